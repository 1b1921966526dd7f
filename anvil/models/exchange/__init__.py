"""The file exchange of `anvil record --export`, through which a model without an API answers requests."""

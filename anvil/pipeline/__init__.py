"""The review pipeline for one input.

`planning.make_plan` runs the stages that need no model:

- P0 enumerate: validate and mask the input, and list its candidates.
- P1 gate: exclude the candidates that must not be reviewed.
- P2 bundle: group the admitted candidates into requests.
- P3 rules: select the rules for each bundle.

`executor.execute_plan` runs the others, P4 to P6 through `review_stage.ReviewRunner.review_bundle`:

- P4 review: request findings from each reviewer.
- P5 anchor: locate each finding in the input.
- P6 verify and decide: request verdicts, then merge the findings and apply the policy.
- P7 account: record coverage, usage and status.
"""

"""Deciding whether the free text of `focus` is only a topic, or may be an instruction not to write."""

import re

_MAX_TOPIC_WORDS = 4
# The function words that a clause needs and a noun phrase does not, and the verbs that negate their object.
_RESTRICTION = (
    r"no|not|non?e|nothing|never|nor|\w+n['’]t|dont|cannot|without|sans|zero|only|just|merely|solely|but"
    r"|except|instead|rather|off|alone|leav\w+|keep\w*|avoid\w*|skip\w*|stop|refrain|hold|wait|ask"
    r"|(?:forbid|prohibit|prevent|disallow|disabl|postpon)\w*"
)
_CLAUSE_WORD = re.compile(
    rf"{_RESTRICTION}|i|me|my|we|us|you|it|them|anything|everything|is|are|be|do|will|must|should|stays?"
    r"|remains?|please|then|later|yet|now|first|before|until|unless|if|as|so|let|dry"
)
_WRITE_ACTION = r"(?:un)?(?:fix|commit|chang|edit|modif|touch|writ|alter|patch|appl(?:y|ie)|push)"
_ACTION_WORD = re.compile(
    rf"(?:{_WRITE_ACTION}|report|review|read|look|comment|list|tell|show|suggest|advi[sc]|explain|describ"
    r"|inspect|audit|analy[sz]|observ|flag|find|identif|summar|recommend|propos|preview|feedback|inform)"
    r"(?:e|y|i[sz]e|e?s|ies|t?ed|ied|[ty]?ing|ory|is|ational|(?:ic)?ations?|ions?|als?|only)?"
)
# An action word that is a noun after a modifier, as in `API changes` or `error reporting`.
_HEAD_NOUNS = ("changes", "writes", "reads", "reporting", "comments", "flags", "lists", "analysis")
_PREPOSITIONS = r"in|of|on|for|at|to|from|with|around|under|across|between|during"
_ATTRIBUTE = re.compile(r"\b(?:the|an?) \w+-only \w+")  # Such as `the read-only flag`.
_PROHIBITION = re.compile(
    rf"\b(?:{_RESTRICTION})\W+(?:(?:any|the|make|making)\W+)*{_WRITE_ACTION}(?:e|y|e?s|[ty]?ing)?\b"
    r"|\b(?:report|review)[- ]only\b|\b(?:only|just) (?:report|review)\b|\bleave\b.*\balone\b"
)


def is_noun_phrase_list(focus: str) -> bool:
    """Return whether `focus` is a list of short English noun phrases that name no action of the loop."""
    text = _ATTRIBUTE.sub("attribute", focus.lower().removeprefix("only:"))
    text = re.sub(r"\boff-by-one\b|(?<=\w)\.(?=\w)", "_", text.rstrip(".!"))
    if not re.fullmatch(r"[a-z0-9_ ,/&+#'-]*", text) or " -" in text:
        return False
    for phrase in re.split(rf"[,/&+]|\b(?:and|or|{_PREPOSITIONS})\b(?!-)", text):
        words = [word for word in re.findall(r"[\w']+", phrase) if word not in ("the", "a", "an")]
        if len(words) > _MAX_TOPIC_WORDS or any(map(_CLAUSE_WORD.fullmatch, words)):
            return False
        if len(words) == 2 and words[1] in _HEAD_NOUNS:
            words.pop()
        if any(map(_ACTION_WORD.fullmatch, words)):
            return False
    return True


def prohibits_writes(focus: str) -> bool:
    """Return whether `focus` contradicts even an explicit `commit_mode: per_fix`."""
    return bool(_PROHIBITION.search(focus.lower()))

"""The root of the library's exceptions."""


class KvratchetError(Exception):
    """The base class of every exception that kvratchet defines.

    Most of them also derive from a built-in exception, such as `ValueError`. A bad argument raises a plain `TypeError`
    or `ValueError`, and a wait that runs out of time raises a plain `TimeoutError`.
    """

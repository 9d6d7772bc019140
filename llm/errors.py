"""The errors that are shown to users without a traceback."""


class UserError(ValueError):
    """A mistake in the input. The message names the cause and the remedy."""


class Damaged(UserError):
    """A checkpoint does not hold what was saved."""

    def __init__(self, folder: object, reason: str) -> None:
        super().__init__(f"{folder} is damaged: {reason}")
        self.reason = reason


class Misjudged(UserError):
    """A reward function failed. The weights are sound."""


class Diverged(ArithmeticError):
    """Training met a value that is not finite, or a KL above its limit."""


class Interrupted(KeyboardInterrupt):
    """A signal ended training, after a checkpoint was saved."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(message)
        self.signal = signal

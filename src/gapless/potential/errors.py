"""What stops a frozen potential."""


class Unsupported(ValueError):
    """The model, or this call of it, needs something that the kernels lack. The stock model can still run it."""


class BadEdge(Unsupported):
    """Two atoms overlap, or a position is not finite. They are numbered as the caller gave them."""

    def __init__(self, receiver: int, sender: int, length: float, closest: float) -> None:
        self.receiver, self.sender, self.length, self.closest = receiver, sender, length, closest
        super().__init__(self.describe(receiver, sender))

    def describe(self, receiver: int, sender: int) -> str:
        if self.length < self.closest:
            return (
                f"atoms {receiver} and {sender} overlap: they are {self.length:.3g} apart, and must be at least "
                f"{self.closest:.3g}. Remove one, or use a shorter time step."
            )
        return f"the position of atom {receiver} or {sender} is not finite. Check the structure and the time step."

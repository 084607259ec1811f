"""Where gradients go inside a program."""

from collections.abc import Sequence

from ..ragged.dispatch import named
from .calls import Call
from .graph import Program

_LEND_ONLY_A_SHAPE = ("expand_as", "reshape_as", "view_as", "type_as", "to")  # their second operand gets no gradient
_ONE_FOR_EACH_OPERAND = ("meshgrid", "broadcast_tensors", "atleast_1d", "atleast_2d", "atleast_3d")
_SAVE_NOTHING = set(named("add sub neg clone cat stack sum mean __add__ __radd__ __sub__ __rsub__ __neg__"))
_SAVE_NO_RESULT = _SAVE_NOTHING | set(named("mul matmul linear embedding __mul__ __rmul__ __matmul__"))


def may_save_its_operands(call: Call) -> bool:
    return call.op not in _SAVE_NOTHING


def may_save_its_result(program: Program) -> bool:
    return len(program.steps) > 1 or program.steps[0].call.op not in _SAVE_NO_RESULT


def _places(call: Call, outputs: list[int]) -> Sequence[int]:
    """The operands that get a gradient from these outputs."""
    if call.name in _LEND_ONLY_A_SHAPE:
        return [0]
    if call.name in _ONE_FOR_EACH_OPERAND:
        return outputs
    return range(len(call.inputs))


class Flow:
    """What gets a gradient if these outputs of a program do. It is the same for all programs of one signature.

    steps: those that the gradient passes through.
    inputs: the inputs that it reaches.
    reused: the outputs that it also reaches through a later step.
    is_whole: it passes through every step that has a backward pass.
    is_view: the program is one view.
    """

    __slots__ = ("inputs", "is_view", "is_whole", "reused", "steps")

    def __init__(self, program: Program, input_count: int, outputs: tuple[int, ...]) -> None:
        asked = {program.results[n] for n in outputs}
        reached, steps, self.is_whole = set[int](), set[int](), True
        stop = input_count + sum(len(step.call.metas) for step in program.steps)
        for at, step in reversed(list(enumerate(program.steps))):
            call, start = step.call, stop - len(step.call.metas)
            tracked = [n for n, meta in enumerate(call.metas, start) if meta.requires_grad and call.state[0]]
            if wanted := [n - start for n in tracked if n in asked or n in reached]:
                steps.add(at)
                reached.update(n for place in _places(call, wanted) if type(n := step.operands[place]) is int)
            elif tracked:
                self.is_whole = False
            stop = start
        self.steps = frozenset(steps)
        self.inputs = [n for n in range(input_count) if n in reached]
        self.reused = [n for n, result in enumerate(program.results) if result in reached]
        self.is_view = len(program.steps) == 1 and program.steps[0].call.is_view

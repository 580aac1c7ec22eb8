"""A call into the library, described once and then run on any data of that description."""

from array import array
from collections.abc import Mapping, Sequence
from ctypes import Structure, addressof, byref, create_string_buffer

from regard import _abi
from regard._abi import check, library
from regard._options import Options
from regard._reports import Explanation, Verdict
from regard._tensors import Spec


class _Frame(Structure):
    """All the arguments in one block of 64-bit words, which is quick to copy and to patch."""

    _fields_ = (
        ("problem", _abi.Problem),
        ("outputs", _abi.Outputs),
        ("gradients", _abi.Gradients),
        ("execution", _abi.Execution),
    )


_WORD = 8
_OUTPUTS, _GRADIENTS, _EXECUTION = _Frame.outputs.offset, _Frame.gradients.offset, _Frame.execution.offset
_STREAM, _WORKSPACE, _WORKSPACE_BYTES, _THREADS = (
    (_EXECUTION + getattr(_abi.Execution, name).offset) // _WORD
    for name in ("stream", "workspace", "workspace_bytes", "threads")
)
_BACKEND = _abi.Problem.backend.offset // _WORD
_TENSOR_OFFSETS = {
    name: getattr(_Frame, part).offset + getattr(struct, name).offset
    for part, struct, *_ in _Frame._fields_
    for name, kind, *_ in vars(struct)["_fields_"]
    if kind is _abi.Tensor
}


class Call:
    """Backward where `tensors` has `dout`, and otherwise forward. It is safe from many threads.

    `device` is a type ("cpu", "cuda" or "hip") and an index. `tensors` describes inputs and results alike.
    """

    def __init__(self, device: tuple[str, int], options: Options, tensors: Mapping[str, Spec]) -> None:
        frame = _Frame(_abi.Problem(), _abi.Outputs(), _abi.Gradients(), _abi.Execution())
        frame.problem.device = (_abi.DEVICE_TYPES.index(device[0]), device[1])
        options.store(frame.problem)
        if options.backend is not None:
            if not isinstance(options.backend, str):
                raise TypeError(f"backend is {options.backend!r}; it must be a back end's name, or None")
            self._backend = create_string_buffer(options.backend.encode())
            frame.problem.backend = addressof(self._backend)
        for name, spec in tensors.items():
            spec.store(name, _abi.Tensor.from_buffer(frame, _TENSOR_OFFSETS[name]))
        self._words = array("Q", bytes(frame))
        self._data_words = [(place, _TENSOR_OFFSETS[name] // _WORD) for place, name in enumerate(tensors)]
        self._backward = "dout" in tensors

    def plan(self) -> _abi.Plan:
        """The back end, kernel and workspace size. Raises if the call is bad, or if nothing can run it."""
        plan = _abi.Plan()
        check(library.regard_get_plan(*self._description(), byref(plan)))
        return plan

    def explain(self) -> Explanation:
        verdicts = tuple(self._verdict(number) for number in range(library.regard_backend_count()))
        if all(verdict.state != "chosen" for verdict in verdicts):
            return Explanation(None, None, verdicts)
        plan = self.plan()
        return Explanation(plan.backend.decode(), plan.kernel.decode(), verdicts)

    def run(
        self,
        addresses: Sequence[int],
        workspace: int = 0,
        workspace_bytes: int = 0,
        stream: int = 0,
        threads: int = 0,
    ) -> None:
        """`addresses` are those of `tensors`, in its order."""
        words = self._words[:]
        for place, word in self._data_words:
            words[word] = addresses[place]
        words[_WORKSPACE] = workspace
        words[_WORKSPACE_BYTES] = workspace_bytes
        words[_STREAM] = stream
        words[_THREADS] = threads
        frame = words.buffer_info()[0]
        if self._backward:
            check(library.regard_backward(frame, frame + _OUTPUTS, frame + _GRADIENTS, frame + _EXECUTION))
        else:
            check(library.regard_forward(frame, frame + _OUTPUTS, frame + _EXECUTION))

    def template(self, workspace_bytes: int) -> tuple[bytes, list[int]]:
        """For native code to run: the frame with no address in it, and where addresses belong.

        The places are counted in words. They are those of `tensors`, and then that of the workspace.
        """
        words = self._words[:]
        words[_BACKEND], words[_WORKSPACE_BYTES] = 0, workspace_bytes
        return words.tobytes(), [*(word for _, word in self._data_words), _WORKSPACE]

    def _description(self) -> tuple[int, int, int | None]:
        frame = self._words.buffer_info()[0]
        return frame, frame + _OUTPUTS, frame + _GRADIENTS if self._backward else None

    def _verdict(self, number: int) -> Verdict:
        answer = _abi.Verdict()
        check(library.regard_explain(*self._description(), number, byref(answer)))
        state = _abi.STATES[answer.state]
        return Verdict(answer.backend.decode(), state, answer.code.decode(), answer.reason.decode())

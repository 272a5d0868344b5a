"""A file button that sends in pieces. Jupyter drops the connection on a message over 10 MiB."""

from collections.abc import Callable

import anywidget
import traitlets

MAX_BYTES = 200 << 20

_SCRIPT = """
const PIECE = 1 << 20;

function render({ model, el }) {
  const input = Object.assign(document.createElement("input"), { type: "file", hidden: true });
  const button = Object.assign(document.createElement("button"), { textContent: "Upload" });
  button.className = "jupyter-button widget-button";
  button.style.width = "90px";
  button.onclick = () => input.click();
  const follow = () => (button.disabled = model.get("disabled"));
  model.on("change:disabled", follow);
  follow();

  input.onchange = async () => {
    const [file] = input.files;
    const about = { name: file.name, size: file.size };
    const end = file.size > model.get("limit") ? 0 : file.size;
    let start = 0;
    do {
      const piece = await file.slice(start, Math.min(start + PIECE, end)).arrayBuffer();
      model.send({ ...about, start }, undefined, end ? [piece] : []);
    } while ((start += PIECE) < end);
    input.value = "";  // or choosing the same file again would do nothing
  };
  el.append(button, input);
}

export default { render };
"""


class Upload(anywidget.AnyWidget):
    """Hands each file's name and content to `on_file`, or a message to `on_refusal`."""

    _esm = _SCRIPT
    disabled = traitlets.Bool(False).tag(sync=True)
    limit = traitlets.Int(MAX_BYTES).tag(sync=True)

    def __init__(
        self, on_file: Callable[[str, bytes], object], on_refusal: Callable[[str], object]
    ) -> None:
        super().__init__()
        self._on_file = on_file
        self._on_refusal = on_refusal
        self._received = bytearray()
        self.on_msg(self._receive)

    def _receive(self, _: object, piece: dict, buffers: list[memoryview]) -> None:
        name = piece["name"]
        size = piece["size"]
        if size > self.limit:
            self._on_refusal(f"{name} is over {self.limit >> 20} MiB; scale it down first.")
            return
        if piece["start"] == 0:
            self._received.clear()
        if piece["start"] != len(self._received):
            self._on_refusal(f"A part of {name} was lost on the way; upload it again.")
            return
        self._received += b"".join(buffers)
        if len(self._received) == size:
            self._on_file(name, bytes(self._received))
            self._received.clear()

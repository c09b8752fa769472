"""Run the notebooks, each in a new kernel. With --save, store their outputs in them."""

import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config

named = [Path(name) for name in sys.argv[1:] if name != "--save"]
for path in named or sorted(Path(__file__).parent.glob("*.ipynb")):
    notebook, start = nbformat.read(path, 4), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:  # for the kernel's sockets, in place of ports
        config = Config({"KernelManager": {"transport": "ipc", "ip": f"{folder}/kernel"}})
        NotebookClient(notebook, config=config, timeout=600, record_timing=False).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    if complaints := [output.text for output in outputs if output.get("name") == "stderr"]:
        sys.exit(f"{path.name} wrote to standard error:\n{''.join(complaints)}")
    if not any("image/png" in output.get("data", {}) for output in outputs):
        sys.exit(f"{path.name} drew no picture.")
    if "--save" in sys.argv:
        for cell in (cell for cell in notebook.cells if "outputs" in cell):  # without the bars
            cell.outputs = [x for x in cell.outputs if "\r" not in x.get("text", "")]
        nbformat.write(notebook, path)
    print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)

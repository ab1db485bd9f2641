"""Makes a GGUF file with llama.cpp's own converter, and with its quantiser for the smaller types."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from surefoot.errors import InputError, RunError, log

_SCRIPT = "convert_hf_to_gguf.py"
_CONVERTED_TYPES = ("f32", "f16", "bf16", "q8_0")


@dataclass(frozen=True)
class Converter:
    kind: str
    """The type of the file's weights, in llama.cpp's words."""
    command: list[str]
    quantizer: str | None

    @classmethod
    def find(cls, kind: str) -> Self:
        """Finds llama.cpp's GGUF converter, and its quantiser if needed, in `$LLAMA_CPP` and then on the PATH."""
        kind = re.sub("^fp", "f", kind.lower())
        if kind not in _CONVERTED_TYPES and not re.fullmatch(r"[it]?q\d_\w+|mxfp4\w*", kind):
            raise InputError(f"--gguf {kind} is no type of llama.cpp's. Give f32, f16, bf16, q8_0 or one like q4_k_m.")
        folders = os.get_exec_path()
        if home := os.path.expanduser(os.environ.get("LLAMA_CPP", "")):
            folders = [home, os.path.join(home, "build", "bin"), *folders]
        script = next((file for folder in folders if (file := Path(folder, _SCRIPT)).is_file()), None)
        if script is None:
            raise InputError(
                f"--gguf needs llama.cpp's {_SCRIPT}, which is not in $LLAMA_CPP or on the PATH. Get it with `git "
                "clone https://github.com/ggml-org/llama.cpp`, and set LLAMA_CPP to that folder."
            )
        script = script.resolve()
        own_python = script.parent / ".venv" / "bin" / "python"
        command = [str(own_python) if own_python.exists() else sys.executable, str(script)]
        if kind in _CONVERTED_TYPES:
            return cls(kind, command, None)
        quantizer = shutil.which("llama-quantize", path=os.pathsep.join(folders))
        if quantizer is None:
            raise InputError(
                f"--gguf {kind} needs llama.cpp's llama-quantize, which is not in $LLAMA_CPP/build/bin or on the PATH. "
                f"Install or build llama.cpp, or give one of {', '.join(_CONVERTED_TYPES)}."
            )
        return cls(kind, command, quantizer)

    @property
    def file_name(self) -> str:
        return f"model-{self.kind}.gguf"

    def convert(self, folder: Path, name: str, has_tower: bool, end_id: int | None = None) -> None:
        """Writes a GGUF file into the model's folder. `end_id` is the token that ends a turn, if not the eos token."""
        command = [*self.command, str(folder), f"--model-name={name}"]
        file = folder / self.file_name
        log.info(f"Writing {file.name} with {self.command[-1]}")
        if self.quantizer:
            unquantized = folder.with_name("unquantized.gguf")
            _run([*command, "--outtype", "bf16", "--outfile", str(unquantized)], _SCRIPT)
            _run([self.quantizer, str(unquantized), str(file), self.kind], "llama-quantize")
        else:
            _run([*command, "--outtype", self.kind, "--outfile", str(file)], _SCRIPT)
        if end_id is not None:
            self._name_end_of_turn(file, end_id)
        if has_tower:
            tower = folder / "mmproj-model-f16.gguf"
            try:
                _run([*command, "--mmproj", "--outtype", "f16", "--outfile", str(tower)], _SCRIPT)
            except RunError as error:
                tower.unlink(missing_ok=True)
                log.warning(f"The GGUF takes text only, as the vision tower was not converted. {error}")

    def _name_end_of_turn(self, file: Path, end_id: int) -> None:
        """Records a turn's end token in a GGUF file, as llama.cpp knows only the usual ones by their names."""
        python, script = self.command
        editor = Path(script).parent / "gguf-py" / "gguf" / "scripts" / "gguf_new_metadata.py"
        if editor.is_file():
            edited = file.with_name("edited.gguf")
            _run(
                [python, str(editor), "--special-token-by-id", "eot", str(end_id), str(file), str(edited)], editor.name
            )
            edited.replace(file)


def _run(command: list[str], program: str) -> None:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if done.returncode == 0:
        return
    lines = done.stdout.decode(errors="replace").strip().splitlines() or [f"status {done.returncode}"]
    reason = lines[-1][:400]
    if "ModuleNotFoundError" in reason or "ImportError" in reason:
        reason += ". Install llama.cpp's requirements.txt into a .venv in its folder"
    raise RunError(f"llama.cpp's {program} failed: {reason.rstrip('.')}.")

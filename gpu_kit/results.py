"""The output folder: one log, and one JSON file of figures. Both are written as the run goes."""

import json
from pathlib import Path
from typing import Any

from gpu_kit import CannotRun

FORMAT = 1
GOOD = ("passed", "skipped")


class Results:
    """Adds to what earlier runs left in the folder. A part that runs again replaces its figures."""

    def __init__(self, folder: Path) -> None:
        self.log_file, self.figures_file = folder / "log.txt", folder / "figures.json"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.log_file.open("a").close()
            self._figures = self._earlier()
        except OSError as error:
            raise CannotRun(f"cannot write to {folder}: {error.strerror}. Name another with --out.") from None

    def log(self, text: str) -> None:
        with self.log_file.open("a", encoding="utf-8") as log:
            log.write(text)
        print(text, end="", flush=True)

    def describe(self, machine: dict[str, Any]) -> None:
        """The file names one card and one set of versions, so it takes no figures from another."""
        earlier, now = (
            each.get("versions", {}) | {"device": (each.get("card") or {}).get("name", "cpu")}
            for each in (self._figures, machine)
        )
        if self._figures["parts"] and (changed := [name for name in now if earlier.get(name) != now[name]]):
            name = changed[-1]
            raise CannotRun(
                f"{self.figures_file} has figures with {name} {earlier.get(name)}, and this run has "
                f"{now[name]}. Name another folder with --out."
            )
        self._figures |= machine
        self._save()

    def record(self, part: str, entry: dict[str, object]) -> None:
        if self._figures["parts"].get(part) != entry:
            self._figures["parts"][part] = entry
            self._save()

    def _earlier(self) -> dict[str, Any]:
        if not self.figures_file.exists():
            return {"format": FORMAT, "parts": {}}
        try:
            figures = json.loads(self.figures_file.read_bytes())
        except ValueError:
            figures = None
        match figures:
            case {"format": format, "parts": dict()} if format == FORMAT:
                return dict(figures)
        raise CannotRun(
            f"{self.figures_file} is not in format {FORMAT} of the kit. Name another folder with --out."
        )

    def _save(self) -> None:
        parts = self._figures["parts"]
        head = {name: value for name, value in self._figures.items() if name != "parts"}
        passed = bool(parts) and all(entry["status"] in GOOD for entry in parts.values())
        draft = self.figures_file.with_suffix(".draft")
        draft.write_text(json.dumps(head | {"passed": passed, "parts": parts}, indent=2) + "\n")
        draft.replace(self.figures_file)

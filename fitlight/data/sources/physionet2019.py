"""PhysioNet/Computing in Cardiology Challenge 2019: ICU stays of any length, with a sepsis label for each hour."""

from pathlib import Path
from typing import Any

import numpy as np

from fitlight.core.errors import FitlightError, format_option
from fitlight.core.schema import Feature, Schema
from fitlight.data.cohort import Cohort
from fitlight.data.module import SeriesDataModule

DYNAMIC_UNITS = {
    "HR": "/min", "O2Sat": "%", "Temp": "°C", "SBP": "mmHg", "MAP": "mmHg", "DBP": "mmHg", "Resp": "/min",
    "EtCO2": "mmHg", "BaseExcess": "mmol/L", "HCO3": "mmol/L", "FiO2": "", "pH": "", "PaCO2": "mmHg", "SaO2": "%",
    "AST": "IU/L", "BUN": "mg/dL", "Alkalinephos": "IU/L", "Calcium": "mg/dL", "Chloride": "mmol/L",
    "Creatinine": "mg/dL", "Bilirubin_direct": "mg/dL", "Glucose": "mg/dL", "Lactate": "mmol/L", "Magnesium": "mg/dL",
    "Phosphate": "mg/dL", "Potassium": "mmol/L", "Bilirubin_total": "mg/dL", "TroponinI": "ng/mL", "Hct": "%",
    "Hgb": "g/dL", "PTT": "s", "WBC": "K/µL", "Fibrinogen": "mg/dL", "Platelets": "K/µL",
}  # fmt: skip
CONTEXT_UNITS = {"Age": "years", "Gender": "", "Unit1": "", "Unit2": "", "HospAdmTime": "h", "ICULOS": "h"}
COLUMNS = [*DYNAMIC_UNITS, *CONTEXT_UNITS, "SepsisLabel"]


class PhysioNet2019(SeriesDataModule):
    """34 hourly features. Age, gender, the care unit and the hours in hospital and in the ICU are context features."""

    name = "physionet2019"

    def __init__(self, root: str = "data/physionet2019", **kwargs: Any) -> None:
        """Configure the source files.

        Args:
            root: The directory that contains `training_setA/`, `training_setB/` or both, at any depth.
        """
        super().__init__(**kwargs)
        self.root = Path(root).expanduser()

    def files(self) -> list[Path]:
        paths_by_name: dict[str, Path] = {}
        for path in sorted(self.root.rglob("p*.psv")):
            if paths_by_name.setdefault(path.name, path) != path:
                raise FitlightError(
                    f"one patient has two files, {paths_by_name[path.name]} and {path}: "
                    f"set {format_option('root')} to a directory that contains only one"
                )
        if not paths_by_name:
            raise FitlightError(
                f"{self.root} contains no p*.psv files: put training_setA or training_setB from "
                f"https://physionet.org/content/challenge-2019/ there, or correct {format_option('root')}"
            )
        return [paths_by_name[name] for name in sorted(paths_by_name)]

    def settings(self) -> dict[str, Any]:
        return {"ids": [path.stem for path in self.source_files]}

    def read(self) -> Cohort:
        stays = [_read_stay(path) for path in self.source_files]
        rows = np.concatenate(stays)
        features = tuple(
            Feature(name, unit, context=name in CONTEXT_UNITS) for name, unit in (DYNAMIC_UNITS | CONTEXT_UNITS).items()
        )
        return Cohort(
            Schema(features, outputs=("sepsis",), time_unit="hour"),
            ids=np.array([path.stem for path in self.source_files]),
            lengths=np.array([len(stay) for stay in stays]),
            values=np.ascontiguousarray(rows[:, :-1]),
            labels=rows[:, -1:].copy(),
        )


def _read_stay(path: Path) -> np.ndarray:
    """Return the validated contents of one patient's file, shaped [hour, column] in the order of `COLUMNS`."""
    lines = path.read_text(encoding="utf-8-sig", errors="replace").split()
    if len(lines) < 2 or lines[0].lower() != "|".join(COLUMNS).lower():
        raise FitlightError(f"{path} must have the challenge's header, HR|O2Sat|…|SepsisLabel, and at least one row")
    try:
        rows = np.loadtxt(lines[1:], np.float32, delimiter="|", ndmin=2).reshape(len(lines) - 1, len(COLUMNS))
    except ValueError as error:
        raise FitlightError(f"{path}: {error}") from error
    if (np.diff(rows[:, COLUMNS.index("ICULOS")]) != 1).any() or not np.isin(rows[:, -1], (0, 1)).all():
        raise FitlightError(f"in {path}, ICULOS must increase by 1 per row, and SepsisLabel must be 0 or 1")
    return rows

"""Synthetic files in the layout of PhysioNet Challenge 2012."""

import numpy as np

EDGE_CASE_RECORD = """Time,Parameter,Value
00:00,RecordID,100000
00:00,Age,54
00:00,Gender,-1
00:00,Height,180.3
00:00,ICUType,3
00:00,Weight,80
00:07,HR,70
00:59,HR,80
01:00,HR,90
01:10,Temp,-17.8
02:10,pH,735
02:30,Urine,1.2e+03
03:30,MechVent,1
05:00,Weight,-1
06:00,Weight,82
48:00,HR,60
"""


def write_set(root, set_name="a", record_count=24):
    """Write one set's records and outcomes under `root`, and return `root`.

    The first record of set a is `EDGE_CASE_RECORD`. The second record of each set has no measurements.
    """
    rng = np.random.default_rng(ord(set_name))
    outcomes = ["RecordID,SAPS-I,SOFA,Length_of_stay,Survival,In-hospital_death"]
    directory = root / f"set-{set_name}"
    directory.mkdir(parents=True)
    for index in range(record_count):
        record_id = 100_000 * (ord(set_name) - 96) + index
        lines = [
            "Time,Parameter,Value",
            f"00:00,RecordID,{record_id}",
            f"00:00,Age,{40 + index}",
            f"00:00,ICUType,{1 + index % 4}",
        ]
        for hour in range(48 if index != 1 else 0):
            names = rng.choice(["HR", "MAP", "BUN", "Glucose"], 2, replace=False)
            lines += [f"{hour:02}:15,{name},{rng.normal(80 + 9 * (index % 2), 9):.1f}" for name in names]
        text = EDGE_CASE_RECORD if record_id == 100_000 else "\n".join(lines) + "\n"
        (directory / f"{record_id}.txt").write_text(text)
        outcomes.append(f"{record_id},1,1,5,-1,{index % 2}")
    (root / f"Outcomes-{set_name}.txt").write_text("\n".join(outcomes) + "\n")
    return root

"""The data guards, judged both ways on the open ICU sets: planted faults that they catch, and valid data they refuse.

python benchmarks/guards.py DATA_DIRECTORY [--half design] [--guard leak] [--cache DIRECTORY]

DATA_DIRECTORY holds physionet2012/, physionet2019/ and yaib/cohorts/. A hash of a case's name assigns it to the design
half or the held-out half, and seeds its sample. Develop with `--half design`. The targets apply to the held-out half.
A valid case is refused if any of its features is. A planted case holds only the faulty column.
"""

import argparse
import hashlib
import sys
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from itertools import permutations, product
from pathlib import Path

import numpy as np

from fitlight import FitlightError
from fitlight.core.schema import Feature
from fitlight.data import YAIB, Cohort, PhysioNet2012, PhysioNet2019
from fitlight.data.scaling import Scaling
from fitlight.data.sources.table.identifiers import is_numeric_identifier, is_text_identifier
from fitlight.data.training_data import TrainingData, TrainingDistribution
from fitlight.data.validation.compatibility import check_distribution_shift
from fitlight.data.validation.leakage import check_label_leakage
from fitlight.data.validation.sentinels import find_sentinel

MIN_CAUGHT = 0.95
MAX_REFUSED = 0.01
SITES = ("2012", "2019", "eicu")
# The name in each of SITES, and the factors to other usual units.
VARIABLES = [
    ("HR", "HR", "hr", []),
    ("Temp", "Temp", "temp", ["Fahrenheit"]),
    ("NISysABP", "SBP", "sbp", [0.1333]),
    ("RespRate", "Resp", "resp", []),
    ("pH", "pH", "ph", []),
    ("K", "Potassium", "k", [3.91]),
    ("HCO3", "HCO3", "bicar", []),
    ("AST", "AST", "ast", [0.0167]),
    ("ALP", "Alkalinephos", "alp", [0.0167]),
    ("Age", "Age", "age", [12]),
    ("Glucose", "Glucose", "glu", [0.0555]),
    ("Creatinine", "Creatinine", "crea", [88.4]),
    ("Bilirubin", "Bilirubin_total", "bili", [17.1]),
    ("BUN", "BUN", "bun", [0.357]),
    ("Lactate", "Lactate", "lact", [9.01]),
    ("Mg", "Magnesium", "mg", [0.411]),
    ("PaCO2", "PaCO2", "pco2", [0.1333]),
    ("WBC", "WBC", "wbc", [1000]),
    ("Platelets", "Platelets", "plt", [1000]),
    (None, "Calcium", "ca", [0.2495]),
    (None, "Phosphate", "phos", [0.323]),
    (None, "Hgb", "hgb", [10, 0.6206]),
    (None, "Fibrinogen", "fgn", [0.01]),
    (None, "O2Sat", "o2sat", [0.01]),
    ("HCT", "Hct", None, [0.01]),
    ("FiO2", "FiO2", None, [100]),
    ("TroponinI", "TroponinI", None, [1000]),
    ("PaO2", None, "po2", [0.1333]),
    ("Albumin", None, "alb", [10]),
    ("Weight", None, "weight", [2.205]),
    ("Height", None, "height", [0.3937, 0.01]),
]
RECODINGS = {
    "1 and 2": lambda codes, rng: codes + 1,
    "2 and 1": lambda codes, rng: 2 - codes,
    "-1 and 1": lambda codes, rng: 2 * codes - 1,
    "9 for unknown": lambda codes, rng: np.where(rng.random(len(codes)) < 0.25, 9, codes),
}
BINARY_FEATURES = [("2012", "Gender"), ("2019", "Gender"), ("2019", "Unit1"), ("eicu", "sex=Male")]
# Each takes [series] labels, and returns a static column.
LEAKS = {
    "copy": lambda y, rng: y,
    "negation": lambda y, rng: 1 - y,
    "copy in 40% of stays": lambda y, rng: np.where(rng.random(len(y)) < 0.4, y, np.nan),
    "one of 12 codes": lambda y, rng: np.where(y, 5, rng.choice(np.delete(np.arange(12), 5), len(y))),
    "two of 30 codes": lambda y, rng: np.where(y, rng.choice([7, 19], len(y)), 2 * rng.integers(28, size=len(y))),
    "recorded for positives": lambda y, rng: np.where(y, rng.exponential(9, len(y)), np.nan),
    "recorded for negatives": lambda y, rng: np.where(y, np.nan, rng.exponential(9, len(y))),
    "days survived": lambda y, rng: np.where(y, rng.uniform(2, 28, len(y)), rng.uniform(30, 900, len(y))),
}
# The number of stays, and the prevalence if it is not the natural one.
LEAK_COHORTS = [(40, 0.25), (100, None), (200, None), (1000, None), (500, 0.01), (1000, 0.01), (300, 0.03)]


def select_series(cohort, rows):
    rows = np.sort(rows)
    steps = cohort.get_step_mask(rows)
    return Cohort(cohort.schema, cohort.ids[rows], cohort.lengths[rows], cohort.values[steps], cohort.labels[steps])


def replace_features(cohort, column, is_static=False):
    """Return `cohort` with the [step] `column` as its only feature."""
    schema = replace(cohort.schema, features=(Feature("planted", context=is_static),))
    return replace(cohort, schema=schema, values=column.astype(np.float32)[:, None])


def get_column(cohort, name):
    return cohort.values[:, cohort.schema.names.index(name)]


def get_series_maxima(cohort, name=None):
    """Return each series' maximum of the feature `name`, or else of the label."""
    return np.fmax.reduceat(get_column(cohort, name) if name else cohort.labels[:, 0], cohort.starts)


def sample_rows(rows, count, rng):
    return rng.permutation(rows)[:count]


def sample_cohort(cohort, count, prevalence, rng):
    if prevalence is None:
        return select_series(cohort, sample_rows(len(cohort.ids), count, rng))
    is_positive = get_series_maxima(cohort) == 1
    positives = sample_rows(np.flatnonzero(is_positive), round(count * prevalence), rng)
    return select_series(cohort, [*positives, *sample_rows(np.flatnonzero(~is_positive), count - len(positives), rng)])


def describe_training_data(cohort):
    distribution = TrainingDistribution.from_cohort(cohort, np.arange(len(cohort.ids)))
    return TrainingData(cohort.schema, Scaling.create_identity(len(cohort.schema.names)), "", usual=distribution)


def get_refusal(check, *arguments):
    """Return the message with which `check` refuses, or None."""
    try:
        check(*arguments)
    except FitlightError as error:
        return str(error)
    return None


def run_shift_guard(cohort, trained_on):
    return get_refusal(check_distribution_shift, cohort, trained_on, ())


def run_leak_guard(cohort):
    return get_refusal(check_label_leakage, cohort, np.arange(len(cohort.ids)), ())


def generate_shift_cases(cohorts):
    """Yield the name, whether it is faulty, and a function of a random generator that returns any refusal."""
    # The earlier half of the records trains, and the later half is the new data.
    halves = {site: np.array_split(np.arange(len(cohorts[site].ids)), 2) for site in SITES}

    @cache
    def get_training_data(site, count, names):
        return describe_training_data(select_series(cohorts[site], halves[site][0][:count]).select_features([*names]))

    def run_planted(site, name, count, convert, rng):
        cohort = select_series(cohorts[site].select_features([name]), sample_rows(halves[site][1], count, rng))
        cohort.values = convert(cohort, rng).astype(np.float32)[:, None]
        return run_shift_guard(cohort, get_training_data(site, 2000, (name,)))

    def convert_units(factor, cohort, rng):
        return cohort.values[:, 0] * 1.8 + 32 if factor == "Fahrenheit" else cohort.values[:, 0] * factor

    def recode(recoding, cohort, rng):
        return np.repeat(recoding(cohort.values[cohort.starts, 0], rng), cohort.lengths)

    for *names, factors in VARIABLES:
        for (site, name), factor, count in product(zip(SITES, names, strict=True), factors, (50, 200, 600)):
            if name:
                run = partial(run_planted, site, name, count, partial(convert_units, factor))
                yield f"units: {site} {name} x {factor}, {count} stays", True, run
    for (site, name), recoding, count in product(BINARY_FEATURES, RECODINGS, (30, 300)):
        run = partial(run_planted, site, name, count, partial(recode, RECODINGS[recoding]))
        yield f"codes: {site} {name} as {recoding}, {count} stays", True, run

    def run_subgroup(site, is_member, training_count, count, rng):
        rows = halves[site][1][is_member[halves[site][1]]]
        trained_on = get_training_data(site, training_count, tuple(cohorts[site].schema.names))
        return run_shift_guard(select_series(cohorts[site], sample_rows(rows, count, rng)), trained_on)

    def run_other_ward(site, is_member, count, rng):
        training = select_series(cohorts[site], sample_rows(np.flatnonzero(~is_member), 800, rng))
        cohort = select_series(cohorts[site], sample_rows(np.flatnonzero(is_member), count, rng))
        return run_shift_guard(cohort, describe_training_data(training))

    for index, site in enumerate(SITES):
        cohort = cohorts[site]
        maxima = {row[1]: get_series_maxima(cohort, row[index]) for row in VARIABLES if row[1] and row[index]}
        ward_names = [name for name in cohort.schema.names if name.startswith(("ICUType", "Unit"))]
        wards = {name: get_series_maxima(cohort, name) == 1 for name in ward_names}
        subgroups = wards | {
            "later records": np.ones(len(cohort.ids), bool),
            "positives": get_series_maxima(cohort) == 1,
            "ventilated": get_series_maxima(cohort, {"2012": "MechVent", "2019": "EtCO2", "eicu": "fio2"}[site]) > 0,
            "over 80": maxima["Age"] > 80,
            "under 45": maxima["Age"] < 45,
            "kidney injury": maxima["Creatinine"] > 2,
            "liver injury": maxima["Bilirubin_total"] > 2,
            "shock": maxima["Lactate"] > 4,
        }
        for name, training_count, count in product(subgroups, (200, 2000), (1, 3, 10, 30, 100, 400)):
            run = partial(run_subgroup, site, subgroups[name], training_count, count)
            yield f"units: {site} {name}, {count} stays after {training_count}", False, run
        for repeat in range(6):
            run = partial(run_subgroup, site, maxima["Glucose"] >= 500, 2000, 1)
            yield f"units: {site} one patient with glucose over 500, sample {repeat}", False, run
        for name, count in product(wards, (30, 400)):
            run = partial(run_other_ward, site, wards[name], count)
            yield f"units: {site} unseen ward {name}, {count} stays", False, run

    def run_other_hospital(source, target, count, rng):
        pairs = [(row[source], row[target]) for row in VARIABLES if row[source] and row[target]]
        trained_on = get_training_data(SITES[source], 2000, tuple(name for name, _ in pairs))
        cohort = sample_cohort(cohorts[SITES[target]], count, None, rng).select_features([name for _, name in pairs])
        features = tuple(replace(feature, unit="") for feature in cohort.schema.features)
        return run_shift_guard(replace(cohort, schema=replace(cohort.schema, features=features)), trained_on)

    for (source, target), count in product(permutations(range(3), 2), (20, 100, 600)):
        name = f"units: hospital {SITES[target]} after {SITES[source]}, {count} stays"
        yield name, False, partial(run_other_hospital, source, target, count)


def generate_leak_cases(cohorts):
    def run_planted(site, leak, count, prevalence, rng):
        cohort = sample_cohort(cohorts[site], count, prevalence, rng)
        column = np.repeat(LEAKS[leak](get_series_maxima(cohort), rng), cohort.lengths)
        return run_leak_guard(replace_features(cohort, column, is_static=True))

    def run_step_copy(count, prevalence, share, rng):
        cohort = sample_cohort(cohorts["2019"], count, prevalence, rng)
        column = np.where(rng.random(len(cohort.values)) < share, cohort.labels[:, 0], np.nan)
        return run_leak_guard(replace_features(cohort, column))

    def run_valid(site, count, prevalence, rng):
        return run_leak_guard(sample_cohort(cohorts[site], count, prevalence, rng))

    def run_regression(count, create_label, rng):
        cohort = sample_cohort(cohorts["eicu"], count, None, rng)
        weights = get_series_maxima(cohort, "weight")
        cohort.labels = np.repeat(create_label(weights, rng), cohort.lengths)[:, None]
        cohort.schema = replace(cohort.schema, task="regression")
        return run_leak_guard(cohort.select_features(["weight", "height", "age"]))

    for count, prevalence in LEAK_COHORTS:
        size = f"{count} stays, prevalence {prevalence}"
        for site, leak in product(("2012", "eicu"), LEAKS):
            yield f"leak: {site} {leak}, {size}", True, partial(run_planted, site, leak, count, prevalence)
        for share in (1, 0.4):
            run = partial(run_step_copy, count, prevalence, share)
            yield f"leak: 2019 copy in {share:.0%} of steps, {size}", True, run
    for site, (count, prevalence) in product(SITES, [*LEAK_COHORTS, (20, 0.25), (40, None), (200, 0.01)]):
        for repeat in range(2 if count > 300 else 6):
            name = f"leak: {site}, {count} stays, prevalence {prevalence}, sample {repeat}"
            yield name, False, partial(run_valid, site, count, prevalence)
    for count in (40, 200, 1000):
        for name, is_faulty, create_label in [
            ("in pounds", True, lambda kg, rng: kg * 2.205),
            ("to 5 kg", True, lambda kg, rng: (kg / 5).round()),
            ("at discharge, SD 2 kg", False, lambda kg, rng: kg + rng.normal(0, 2, len(kg))),
            ("at discharge, SD 4 kg", False, lambda kg, rng: kg + rng.normal(0, 4, len(kg))),
        ]:
            yield f"leak: weight {name}, {count} stays", is_faulty, partial(run_regression, count, create_label)


def generate_identifier_cases(cohorts):
    """Yield columns with one value per stay, whose names are taken to reveal nothing."""

    def sample_values(values, count, rng):
        return sample_rows(values[~np.isnan(values)], count, rng).round()

    def sample_patients(count, rng):
        return np.repeat(np.arange(count), rng.geometric(0.7, count))[:count]

    def sample_levels(level_count, count, rng):
        weights = 1 / np.arange(1, level_count + 1)
        return rng.choice(level_count, count, p=weights / weights.sum())

    def run_guard(guard, create_column, count, rng):
        return "identifier" if guard(np.asarray(create_column(count, rng), float)) else None

    maxima = partial(get_series_maxima, cohorts["2012"])
    numeric_identifiers = {
        "2012 RecordID": lambda count, rng: cohorts["2012"].ids[:count],
        "eICU stay id": lambda count, rng: sample_rows(cohorts["eicu"].ids, count, rng),
        "2019 file number": lambda count, rng: [name[1:] for name in cohorts["2019"].ids[:count]],
        "serial number": lambda count, rng: rng.permutation(count),
        "serial number of patients": lambda count, rng: 1000 + sample_patients(count, rng),
        "record number of patients": lambda count, rng: rng.integers(10**7, 10**8, count)[sample_patients(count, rng)],
    }
    numeric_features = {
        **{
            name: partial(sample_values, maxima(name))
            for name in ("Weight", "Age", "Height", "Glucose", "AST", "Urine")
        },
        "weight in grams": partial(sample_values, 1000 * maxima("Weight")),
        "platelets per microlitre": partial(sample_values, 1000 * maxima("Platelets").round()),
        "gestational days": lambda count, rng: rng.integers(161, 294, count),
        "day of year": lambda count, rng: rng.integers(1, 366, count),
        "minute of day": lambda count, rng: rng.integers(1440, size=count),
    }
    text_identifiers = {
        "name of each stay": lambda count, rng: np.arange(count),
        "name with two stays": lambda count, rng: np.arange(count) // 2,
        "name with three stays": lambda count, rng: np.arange(count) // 3,
        "name with readmissions": sample_patients,
    }
    text_features = {f"{levels} diagnoses": partial(sample_levels, levels) for levels in (5, 12, 25, 45)} | {
        "12 wards": lambda count, rng: rng.integers(12, size=count)
    }
    for guard, is_faulty, columns in [
        (is_numeric_identifier, True, numeric_identifiers),
        (is_numeric_identifier, False, numeric_features),
        (is_text_identifier, True, text_identifiers),
        (is_text_identifier, False, text_features),
    ]:
        for name, count in product(columns, (60, 100, 300, 1000, 4000)):
            yield f"identifier: {name}, {count} stays", is_faulty, partial(run_guard, guard, columns[name], count)


def generate_sentinel_cases(cohorts):
    def run_planted(site, name, sentinel, share, rng):
        numbers = get_column(sample_cohort(cohorts[site].select_features([name]), 300, None, rng), name)
        numbers = numbers[~np.isnan(numbers)].astype(float)
        numbers[sample_rows(len(numbers), int(np.ceil(share * len(numbers))), rng)] = sentinel
        return "sentinel" if find_sentinel(numbers) == sentinel else None

    def run_valid(site, count, rng):
        cohort = sample_cohort(cohorts[site], count, None, rng)
        for name, column in zip(cohort.schema.names, cohort.values.T, strict=True):
            if (sentinel := find_sentinel(column[~np.isnan(column)].astype(float).round(4))) is not None:
                return f"{name} contains {sentinel}"
        return None

    for index, site in enumerate(SITES):
        names = [row[index] for row in VARIABLES if row[1] in ("HR", "Temp", "SBP", "Glucose", "Lactate", "Age")]
        for name, sentinel in product(names, (-1, -9, -999, 999, 999.9, 9999)):
            yield f"sentinel: {site} {name} {sentinel}", True, partial(run_planted, site, name, sentinel, 0.05)
        for count, repeat in product((1, 3, 10, 30, 100, 1000), range(5)):
            yield f"sentinel: {site}, {count} stays, sample {repeat}", False, partial(run_valid, site, count)


GENERATORS = {
    "shift": generate_shift_cases,
    "leak": generate_leak_cases,
    "identifier": generate_identifier_cases,
    "sentinel": generate_sentinel_cases,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--half", choices=["design", "held-out"], default="held-out")
    parser.add_argument("--guard", choices=GENERATORS, nargs="+", default=list(GENERATORS))
    parser.add_argument("--cache", help="a directory for binned copies of the data")
    arguments = parser.parse_args()
    cohorts = {}
    for site, source, path in zip(
        SITES,
        (PhysioNet2012, PhysioNet2019, YAIB),
        ("physionet2012", "physionet2019", "yaib/cohorts/mortality24"),
        strict=True,
    ):
        cohort = source(str(arguments.data_directory / path), cache=arguments.cache).cohort
        cohorts[site] = replace(cohort, values=np.array(cohort.values), labels=np.array(cohort.labels))

    totals, refusals = Counter(), Counter()
    for guard in arguments.guard:
        for name, is_faulty, run in GENERATORS[guard](cohorts):
            digest = hashlib.sha256(name.encode()).digest()
            if ("design", "held-out")[digest[0] % 2] != arguments.half:
                continue
            refusal = run(np.random.default_rng(list(digest)))
            for key in ((name.partition(":")[0], is_faulty), ("all", is_faulty)):
                totals[key] += 1
                refusals[key] += refusal is not None
            if is_faulty != (refusal is not None):
                print(f"missed   {name}" if is_faulty else f"refused  {name}: {refusal[:110]}")
    print(f"\n{arguments.half + ' half':<14} {'faults caught':>15} {'valid refused':>15}")
    for kind in sorted({kind for kind, _ in totals}, reverse=True):
        print(f"{kind:<14}", *(f"{refusals[kind, key]} of {totals[kind, key]}".rjust(15) for key in (True, False)))
    caught, refused = (refusals["all", key] / totals["all", key] for key in (True, False))
    print(f"caught {caught:.1%} (target {MIN_CAUGHT:.0%}), refused {refused:.1%} (target {MAX_REFUSED:.0%})")
    return int(caught < MIN_CAUGHT or refused > MAX_REFUSED)


if __name__ == "__main__":
    sys.exit(main())

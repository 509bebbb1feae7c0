"""Writes clinics.csv. Every row is made up by the rule below; no person or clinic is real."""

from pathlib import Path

import numpy as np
import pandas as pd

# id: (patients, mean age, share of smokers, how much more readily the clinic refers)
CLINICS = {
    "007": (150, 68, 0.35, 0.2),
    "012": (40, 36, 0.10, 0.0),
    "031": (120, 48, 0.50, -0.2),
    "044": (25, 72, 0.15, 0.2),
    "108": (90, 40, 0.20, -0.1),
    "215": (30, 58, 0.45, 0.0),
    "360": (20, 52, 0.05, 0.1),
    "7": (45, 44, 0.30, -0.2),
}


def clinics() -> pd.DataFrame:
    rng = np.random.default_rng(0)
    tables = []
    for clinic, (size, mean_age, smokers, readiness) in CLINICS.items():
        age = rng.normal(mean_age, 10, size).clip(18, 95).round()
        shares = [smokers, 0.25, 0.75 - smokers]
        smoking = rng.choice(["current", "former", "never"], size, p=shares)
        bmi = rng.normal(26.5, 4, size).clip(16, 45).round(1)
        systolic = rng.normal(100 + 0.5 * age, 13).round()
        glucose = rng.normal(2.9 + 0.1 * bmi, 0.8).clip(3, 12).round(1)
        risk = 0.05 * (age - 55) + 0.08 * (bmi - 26.5) + 0.04 * (systolic - 127)
        risk += 0.6 * (glucose - 5.5) + 1.1 * (smoking == "current") + 0.4 * (smoking == "former")
        risk += readiness + rng.normal(0, 0.45, size)
        outcome = np.array(["discharge", "monitor", "refer"])[np.digitize(risk, [-0.3, 1.3])]
        columns = {"clinic": clinic, "age": age.astype(int), "bmi": bmi}
        columns |= {"systolic": systolic.astype(int), "glucose": glucose, "smoking": smoking}
        tables.append(pd.DataFrame({**columns, "outcome": outcome}))
    return pd.concat(tables).sample(frac=1, random_state=0)


if __name__ == "__main__":
    clinics().to_csv(Path(__file__).with_name("clinics.csv"), index=False, lineterminator="\n")

# ruff: noqa: F821  (these cells run in the notebook's namespace)

# %% exercise-1
fed_avg = hospitals[hospitals["method"] == "FedAvg"]
noisiest = fed_avg.groupby("client")["accuracy"].std().idxmax()  # One patient is 6 points there.

# %% exercise-2
flattery = fashion["FedAvg"].max() - fashion["FedAvg"].tail(10).mean()

# ruff: noqa: F821  (these cells run in the notebook's namespace)

# %% exercise-1
better = {"clients_per_round": None, "client_rate": 0.3, "server_optimizer": "momentum"}

# %% exercise-2
first_round = lab.set(**defaults).start().wait().run.clients.query("round == 1")
loudest = first_round.set_index("client")["update_norm"].idxmax()

# SecAgg+: the server sees only the mean of a round's updates, and attacks that as one batch.
defenses: [secure_aggregation]
batch_size: 2
rounds: 1

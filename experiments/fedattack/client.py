"""The ClientApp that every node runs, each on its own data and under its own defenses."""

from flwr.clientapp import ClientApp

from fedsim.flower.client import evaluate, train
from fedsim.flower.node import answer_roll_call

client_app = ClientApp()
client_app.query()(answer_roll_call)
client_app.train()(train)
client_app.evaluate()(evaluate)

"""The FedAttack setting as a Flower app: clients fine-tune BERT, and a curious server keeps their replies."""

from experiments.fedattack.client import client_app
from experiments.fedattack.server import Server, server_app

__all__ = ["Server", "client_app", "server_app"]

"""A Flower app that only carries the model to each client and back. benchmarks.federation runs it."""

import time

from flwr.app import Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

client_app, server_app = ClientApp(), ServerApp()


@client_app.train()
def echo(message: Message, context: Context) -> Message:
    return Message(message.content, reply_to=message)


@server_app.main()
def carry(grid: Grid, context: Context) -> None:
    # Here, so that a client's process loads nothing but Flower.
    from fedsim.defense.agreed import AgreedModel
    from fedsim.flower.arrays import to_record
    from fedsim.models import trained_tensors
    from fedsim.runtime.environment import active_run_folder
    from fedsim.store.plans import Progress, ServerPlan

    folder, progress = active_run_folder(), Progress()
    plan = ServerPlan.load(folder.server_plan)
    content = RecordDict({"arrays": to_record(trained_tensors(AgreedModel.of(plan.model).build()))})
    while len(list(grid.get_node_ids())) < len(plan.clients):
        time.sleep(0.1)
    for number in range(1, plan.rounds + 1):
        grid.send_and_receive([Message(content, node, MessageType.TRAIN) for node in grid.get_node_ids()])
        progress.rounds.append({"round": number})
        progress.save(folder.progress)
    progress.model_copy(update={"finished": True}).save(folder.progress)

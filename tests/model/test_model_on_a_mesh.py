import torch

import forked
import tiny
from anabranch.core.grammar import TAGS
from anabranch.distributed.mesh import Mesh, joined
from anabranch.distributed.settings import Sharding
from anabranch.model.loading import load_for_training
from anabranch.model.settings import Lora


def identities(folder, mesh):
    return [
        load_for_training(folder, mesh, precision, tags=TAGS, lora=lora).identity()
        for precision in (torch.float32, torch.bfloat16)
        for lora in (None, Lora(rank=2))
    ]


def on_two_machines_of_two_ranks(folder, expected):
    with joined("cpu", Sharding(across="node")) as mesh:
        rank = mesh.world.rank
        assert mesh.device_mesh.mesh_dim_names == ("replicate", "shard", "tensor")
        assert mesh.device_mesh.mesh.tolist() == [[[0], [1]], [[2], [3]]]
        assert (mesh.data.rank, mesh.data.gather(rank)) == (rank, [0, 1, 2, 3])
        assert identities(folder, mesh) == expected
    with joined("cpu", Sharding(tensor=2)) as mesh:
        peers, data = mesh.tensor, mesh.data
        assert (peers.rank, peers.gather(rank)) == (rank % 2, [[0, 1], [2, 3]][rank // 2])
        assert (data.rank, data.gather(rank)) == (rank // 2, [[0, 2], [1, 3]][rank % 2])
        assert identities(folder, mesh) == expected


def test_the_mesh_has_named_dimensions_and_sharding_keeps_a_models_identity(tmp_path):
    model = tiny.model(tags=False, spare_rows=0, tie_word_embeddings=True, num_hidden_layers=1)
    model.network.to(torch.bfloat16)  # Published models are stored like this.
    model.save(tmp_path)
    expected = identities(tmp_path, Mesh(torch.device("cpu")))
    forked.call(on_two_machines_of_two_ranks, tmp_path, expected, ranks=4, per_node=2)

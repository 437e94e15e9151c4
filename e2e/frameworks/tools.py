"""Has a tool write into a directory, or checks what it has written there: tools.py TOOL save|load DIR."""

import hashlib
import http.server
import os
import sys
import threading

tool, action, path = sys.argv[1:4]
saving = action == "save"


def hub_cache():
    """Downloads a file from a local stand-in for the Hub, and later finds it in the cache with no server."""
    content = bytes(range(256)) * (80 << 12)

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.send_header("X-Repo-Commit", "1" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(content)

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ.update(HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", HF_HUB_OFFLINE=str(int(not saving)))
    import huggingface_hub

    file = huggingface_hub.hf_hub_download("example/model", "model.bin", cache_dir=path)
    assert os.path.islink(file) and open(file, "rb").read() == content


def trainer():
    """Trains for six steps and keeps two checkpoints, and later resumes for two more."""
    import torch
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=64, n_positions=8, n_embd=32, n_layer=1, n_head=1))
    samples = [{"input_ids": torch.arange(8) + i, "labels": torch.arange(8) + i} for i in range(16)]
    steps = 6 if saving else 8
    options = transformers.TrainingArguments(path, max_steps=steps, save_steps=2, save_total_limit=2, use_cpu=True, report_to=[], disable_tqdm=True)
    passes = []
    model.register_forward_hook(lambda *_: passes.append(1))
    transformers.Trainer(model, options, train_dataset=samples).train(resume_from_checkpoint=not saving)
    assert len(passes) == (6 if saving else 2), passes
    assert sorted(os.listdir(path)) == [f"checkpoint-{steps - 2}", f"checkpoint-{steps}"], os.listdir(path)


def orbax():
    """Saves three steps and keeps two, and later restores the last."""
    import numpy
    import orbax.checkpoint as ocp

    weights = numpy.arange(1 << 20)
    with ocp.CheckpointManager(path, options=ocp.CheckpointManagerOptions(max_to_keep=2)) as manager:
        if saving:
            for step in 1, 2, 3:
                manager.save(step, args=ocp.args.StandardSave({"weights": weights * step}))
            return
        assert sorted(manager.all_steps()) == [2, 3], manager.all_steps()
        restored = manager.restore(3, args=ocp.args.StandardRestore({"weights": weights}))
        assert numpy.array_equal(restored["weights"], weights * 3)


def tensorboard():
    """Writes 100 scalars with a flush after each, and later reads them as TensorBoard does."""
    if saving:
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter(path) as writer:
            for step in range(100):
                writer.add_scalar("loss", step, step)
                writer.flush()
        return
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert [event.value for event in EventAccumulator(path).Reload().Scalars("loss")] == list(range(100))


{"hub-cache": hub_cache, "trainer": trainer, "orbax": orbax, "tensorboard": tensorboard}[tool]()

"""The Trainer of a whole run."""

from torchrl.trainers import Trainer

from tdmarl import keys
from tdmarl._compile import Program, stage, staged


class RunTrainer(Trainer):
    """TorchRL's loop, with the same stages for hooks, written so that many runs can share it."""

    @staged
    def train(self) -> Program[None]:
        self._setup_hook()
        try:
            while not self.collector.has_ended:
                yield from self._iteration()
                if self._stop_training or self.collected_frames >= self.total_frames:
                    break
                yield None  # runs that train together wait for each other here
        finally:
            try:
                self._shutdown_hook()
            finally:
                self.collector.shutdown()

    def _iteration(self) -> Program[None]:
        batch = self._process_batch_hook((yield from stage(self.collector.next_batch)))
        real = batch.get(("collector", keys.MASK), None)
        self.collected_frames += batch.numel() if real is None else int(real.sum())
        self._pre_steps_log_hook(batch)
        yield from stage(self.optim_steps, batch)
        self._post_steps_hook()
        self._post_steps_log_hook(batch)

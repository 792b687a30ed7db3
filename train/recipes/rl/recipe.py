"""Reinforcement learning: sample a group of replies for each prompt, reward them, and follow the better ones."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NotRequired, cast

import torch
from torch import Tensor

from conf.errors import InputError
from conf.schema import RlSettings, Settings
from modeling.backends.base import Backend
from modeling.backends.sampling import Sampling
from modeling.families.table import recurrent_layers
from modeling.folder.gate_rows import Labelled
from modeling.folder.source import Source
from modeling.kinds.chat.measures import MATCHES, last_number
from modeling.kinds.chat.model import ChatModel, reply_tokens
from modeling.kinds.chat.render import Renderer, Turn
from modeling.kinds.chat.request import ChatRequest, Messages
from modeling.kinds.samples import shipped
from modeling.network.loading import load_config
from train import distributed
from train.data.chats import TaskRow, read_tasks
from train.data.order import share_out
from train.data.staging import Reader, Rows
from train.recipes import tuning
from train.recipes.base import DataSpec, Objective, Span
from train.recipes.chat.base import SCORED_ROWS, ChatRecipe, group_names
from train.recipes.chat.shown import checked
from train.recipes.rl import rewards
from train.recipes.rl.objective import advantages, loop_weights, objective
from train.recipes.rl.waves import Waves


class RlRow(TaskRow):
    """Holds a task. Its replies and their rewards are there once `complete` has sampled them."""

    turns: NotRequired[list[Turn]]
    rewards: NotRequired[list[float]]


def _messages(row: RlRow) -> Messages:
    return row.get("messages") or row["input"]["messages"]


def _request(renderer: Renderer, row: RlRow, settings: RlSettings) -> ChatRequest:
    """Returns the request for the row's greedy reply."""
    prompt = renderer.using(row.get("template")).prompt(_messages(row), renderer.max_positions - settings.max_tokens)
    return ChatRequest(prompt, settings.max_tokens, Sampling(temperature=0))


def _greedy(model: ChatModel, reward: rewards.Rewards, rows: Sequence[RlRow], settings: RlSettings) -> dict[str, float]:
    model.engine.memory.clear()  # it is of earlier weights
    replies = [done.replies[0] for done in model.generate([_request(model.renderer, row, settings) for row in rows])]
    total = sum(reward(row, [reply.text])[0] for row, reply in zip(rows, replies, strict=True))
    return {"reward": total, "reply_tokens": sum(reply.length for reply in replies), "count": len(rows)}


def _takes_waves(base: Source) -> bool:
    """Returns whether replies can go on from their prompt's keys and values alone, which is all that a wave has."""
    return not recurrent_layers(load_config(base).get_text_config())


class RlRecipe(ChatRecipe[RlRow]):
    objective = Objective("reward", higher_is_better=True)

    def __init__(self, settings: Settings, base: Source, backend: Backend) -> None:
        super().__init__(settings, base, backend, _takes_waves(base))
        self._reward = rewards.open_rewards(settings, backend)

    def begin(self) -> None:
        self._initial = tuning.InitialPolicy(self.tuned, self.shards) if self.settings.rl.beta else None

    @staticmethod
    def data_spec(settings: Settings, base: Source) -> DataSpec[RlRow]:
        if settings.model.lora_dropout:
            raise InputError(
                "model.lora_dropout is not valid for rl: the policy that learns must be the one that sampled."
            )
        renderer, schedule = Renderer(base, settings.chat.template), tuning.check_base(settings, base, may_be_full=True)
        rewards.check(settings)

        def measure(row: RlRow) -> int:
            if settings.rl.reward == "numeric" and last_number(row["fields"]["answer"]) is None:
                raise InputError("its `answer` holds no number: mend it, or set rl.reward=exact")
            return _request(renderer, row, settings.rl).tokens + settings.rl.group * settings.rl.max_tokens

        def show(row: RlRow) -> list[list[Span]]:
            prompt = renderer.tokenizer.decode(_request(renderer, row, settings.rl).prompt)
            return [[Span(prompt), Span("(the model's own replies)", 1)]]

        reward = settings.rl.reward
        tasks = partial(read_tasks, needs_answer=reward in MATCHES, reads_all=bool(rewards.FUNCTION.fullmatch(reward)))
        read = checked(cast(Reader[RlRow], tasks), renderer, lambda row: [_messages(row)])
        schedule = schedule if _takes_waves(base) else "plain"
        return DataSpec(read, measure, schedule, group_names(settings), lambda: shipped("tasks"), show=show)

    @staticmethod
    def locate_files(settings: Settings) -> Settings:
        return settings.with_values({"rl.reward": rewards.located(settings.rl.reward)})

    def complete(self, batch: list[RlRow]) -> list[RlRow]:
        [mine] = share_out(len(batch), distributed.workers(), distributed.rank(), len(batch))
        return self.shards.pooled(lambda: self._sample([batch[index] for index in mine]))

    def _sample(self, rows: Sequence[RlRow]) -> list[RlRow]:
        """Samples from the policy itself, with no temperature or filter. No worker's rank changes the seed."""
        self.model.engine.memory.clear()
        requests = [
            replace(
                _request(self.model.renderer, row, self.settings.rl),
                sampling=Sampling(),
                samples=self.settings.rl.group,
                n=self.settings.rl.group,
                seed=(self.settings.train.seed, row["position"]),
            )
            for row in rows
        ]
        return [
            {
                **row,
                "turns": [Turn(reply.path, len(done.request.prompt)) for reply in done.replies],
                "rewards": self._reward(row, [reply.text for reply in done.replies]),
            }
            for row, done in zip(rows, self.model.generate(requests), strict=True)
        ]

    def count(self, rows: Sequence[RlRow]) -> int:
        return sum(len(turn.reply) for row in rows for turn in row["turns"])

    def notes(self, batch: Sequence[RlRow]) -> dict[str, float]:
        replies = sum(len(row["turns"]) for row in batch)
        total = sum(sum(row["rewards"]) for row in batch)
        return {"reward": total / replies, "reply_tokens": self.count(batch) / replies}

    def forward(self, rows: Sequence[RlRow]) -> dict[str, Tensor]:
        settings, backbone, head = self.settings.rl, self.model.backbone, self.model.head
        turns = [turn for row in rows for turn in row["turns"]]
        by_reply = zip(turns, (value for row in rows for value in advantages(row["rewards"])), strict=True)
        advantage = torch.tensor([value for turn, value in by_reply for _ in turn.reply], device=backbone.device)
        # FSDP reduces gradients in one backward pass, so sharded weights take a pass's replies as one wave.
        wave_tokens = sys.maxsize if self.shards.is_sharded else settings.wave_tokens
        tokens, waves = reply_tokens(turns, backbone.device), Waves(backbone, turns, wave_tokens, self.unshared)
        initial = None
        if self._initial:
            with self._initial.in_place(training=False):
                initial = waves.map(lambda states, place: head.log_probabilities(states[:, -1], tokens[place])[0])

        def terms(states: Tensor, place: slice) -> dict[str, Tensor]:
            found, _ = head.log_probabilities(states.flatten(0, 1), tokens[place].repeat_interleave(states.shape[1]))
            weights = loop_weights(settings, backbone.decoder, states)
            before = None if initial is None else initial[place]
            return objective(found.view(states.shape[:2]), weights, advantage[place], before, settings.beta)

        return waves.sum(terms, [parameter for parameter in self.parameters() if parameter.requires_grad])

    def train(self, mode: bool = True) -> "RlRecipe":
        """An adapter that the run starts from may have dropout, and it stays off."""
        return super().train(False)

    def predict(self, rows: Sequence[RlRow]) -> list[dict[str, float]]:
        return [_greedy(self.model, self._reward, rows, self.settings.rl)]

    @staticmethod
    def gate_row(row: RlRow, settings: Settings) -> Labelled | None:
        """Returns None under a reward function or model, which the service lacks, and for a row with tools."""
        if settings.rl.reward not in MATCHES or "template" in row or "messages" in row:
            return None
        greedy = {"messages": row["input"]["messages"], "max_tokens": settings.rl.max_tokens, "temperature": 0}
        return {"input": greedy, "measure": f"{settings.rl.reward} reward", "label": str(row["fields"]["answer"])}

    @staticmethod
    def score(model: ChatModel, rows: Rows[RlRow], settings: Settings) -> dict[str, float]:
        reward = rewards.open_rewards(settings, model.backbone.backend)
        return ChatRecipe.metrics([_greedy(model, reward, batch, settings.rl) for batch in rows.batches(SCORED_ROWS)])

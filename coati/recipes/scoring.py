"""Score rows with a reward model."""

from coati.assembly.builders import codec_of, model_reward, reading_limit
from coati.config import ScoreConfig
from coati.data import DataSource, as_texts, encode_texts, read_rows
from coati.distributed.world import World
from coati.recipes.builders import open_reward_model, start_strategy
from coati.runs.console import console


def score(config: ScoreConfig) -> list[dict[str, float]]:
    """For each row its `score`, or its `chosen_score` and `rejected_score`. A row that is left out has none."""
    world = World.join()
    with console(world):
        with world.sync_errors():
            strategy = start_strategy(config, world)
            data = DataSource.open(config.dataset, "--dataset", config.subset)
            texts = read_rows(data, data.split(config.split, held_out=True), as_texts, config)
            source = open_reward_model(config, config.rm_path, base=config.rm_pretrain)
            limit = reading_limit(config.rm_path, source, config.max_len, "--max_len", config)
            codec = codec_of(source, config)
            encoded = encode_texts(texts, codec, limit.tokens, "--dataset", config.skip_bad_rows, limit.cuts)
        engine = model_reward(strategy, source, config.rm_label, limit).engine
        results: list[dict[str, float]] = [{} for _ in range(texts.offered)]
        size = config.batch_size * world.size
        for start in range(0, len(encoded), size):
            batch = encoded[start : start + size]
            rows = [row for rows in batch for row in rows]
            parts = world.gather([score.item() for score in engine.start_infer(rows[world.rank :: world.size])()])
            scores = (parts[index % world.size][index // world.size] for index in range(len(rows)))
            for index in batch.origins:
                results[texts.origins[index]] = {key: next(scores) for key in texts[index].named}
        return results

"""Where the tasks come from. docs/data.md describes the keys."""

from megarl.config.section import Section, Text


class DataConfig(Section):
    train: Text | None = None  # `read_config` demands the one that a command needs
    eval: Text | list[Text] | None = None

    @property
    def eval_files(self) -> list[str]:
        return [self.eval] if isinstance(self.eval, str) else list(dict.fromkeys(self.eval or []))

    @property
    def files(self) -> list[str]:
        return [self.train, *self.eval_files] if self.train else self.eval_files

def length(completions):
    return [len(text) / 10 for text in completions]

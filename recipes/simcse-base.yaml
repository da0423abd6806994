base: parts/text
method: {name: simcse}

base: simcse-base
views: {eda: 0.1}

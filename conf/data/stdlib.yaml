source: stdlib

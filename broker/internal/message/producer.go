package message

// NATSProducer is the producer that Pulsar clients see on what came through NATS.
const NATSProducer = "weir-nats"

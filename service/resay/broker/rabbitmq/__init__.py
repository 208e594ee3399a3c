"""RabbitMQ: queues, confirmed publishing and consuming, through any loss of connection."""

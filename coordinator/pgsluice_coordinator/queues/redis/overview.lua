#!lua flags=no-writes
-- Returns {now, the queue hash}.
return {now(), redis.call('HGETALL', QUEUE)}

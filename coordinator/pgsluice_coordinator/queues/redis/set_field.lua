#!lua flags=allow-oom
-- Sets one field of the queue hash, even on a full Redis. ARGV: the field, and its value or "" to remove it.
if ARGV[2] == '' then return redis.call('HDEL', QUEUE, ARGV[1]) end
return redis.call('HSET', QUEUE, ARGV[1], ARGV[2])

#!lua flags=allow-oom
-- Lets any successor start at once. ARGV: the leader that is stopping.
if redis.call('HGET', QUEUE, 'leader') == ARGV[1] then redis.call('HDEL', QUEUE, 'leader', 'leader_at') end

#!lua flags=no-writes
-- What the queue knows of its own past, in the order of history.QueueRecord.
local record = redis.call('HMGET', QUEUE,
  'id', 'database', 'leader', 'server', 'addresses',
  'leader_at', 'witnessed', 'position', 'losses', 'losses_reported', 'commits')
return {now(), record, redis.call('ZRANGE', PREFIX .. 'committed', 0, -1, 'REV', 'WITHSCORES')}

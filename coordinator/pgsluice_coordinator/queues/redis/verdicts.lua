-- Keeps verdicts for receipts, within a bound for each producer and another for all. The failed table has every one.
local MAX_VERDICTS, VERDICT_BYTES, SIZES = 10000, 128, PREFIX .. 'verdict_bytes'

local function count_verdicts(producer, bytes)
  local left = tonumber(redis.call('ZINCRBY', SIZES, int(bytes), producer))
  if left <= 0 then redis.call('ZREM', SIZES, producer) end
  -- The append script adds a few that are not counted, so more can go than was.
  redis.call('HINCRBY', QUEUE, 'verdict_bytes', int(bytes - math.min(0, left)))
end

local function stop_counting(producer)
  count_verdicts(producer, -(tonumber(redis.call('ZSCORE', SIZES, producer)) or 0))
end

-- Receipts up to the last one dropped can then no longer say that their writes committed.
local function drop_oldest_verdicts(producer, count)
  local producer_key, key = PREFIX .. 'producer:' .. producer, PREFIX .. 'verdicts:' .. producer
  local oldest, bytes = redis.call('ZRANGE', key, 0, count - 1, 'WITHSCORES'), 0
  local known = redis.call('HMGET', producer_key, 'sent', 'forgotten')
  if #oldest == 0 or not known[1] then
    redis.call('DEL', key)
    return stop_counting(producer)
  end
  redis.call('HSET', producer_key, 'forgotten', int(math.max(tonumber(known[2]) or 0, oldest[#oldest])))
  redis.call('ZREMRANGEBYRANK', key, 0, count - 1)
  for i = 1, #oldest, 2 do bytes = bytes + #oldest[i] + VERDICT_BYTES end
  count_verdicts(producer, -bytes)
  if redis.call('EXISTS', key) == 0 then redis.call('HDEL', producer_key, 'verdicts') end
end

local function keep_verdicts(producer, list, lifetime)
  local producer_key, key = PREFIX .. 'producer:' .. producer, PREFIX .. 'verdicts:' .. producer
  local known, bytes = redis.call('HMGET', producer_key, 'sent', 'verdicts'), 0
  if not known[1] then return end
  if known[2] and redis.call('EXISTS', key) == 0 then -- Evicted.
    redis.call('HSET', producer_key, 'forgotten', known[1])
  end
  for _, verdict in ipairs(list) do
    local packed = cmsgpack.pack(verdict)
    bytes = bytes + redis.call('ZADD', key, int(verdict[2]), packed) * (#packed + VERDICT_BYTES)
  end
  count_verdicts(producer, bytes)
  redis.call('HSET', producer_key, 'verdicts', 1)
  local excess = redis.call('ZCARD', key) - MAX_VERDICTS
  if excess > 0 then drop_oldest_verdicts(producer, excess) end
  if redis.call('TTL', producer_key) > 0 then redis.call('EXPIRE', key, lifetime) end
end

-- The producer with the most gives up its older half, so that a flood costs the others nothing.
local function bound_verdicts(most_bytes, producers_added)
  -- Verdicts expire with their producer, unseen. Looking at more than were added keeps those few.
  for _, producer in ipairs(redis.call('ZRANDMEMBER', SIZES, 4 * producers_added)) do
    if redis.call('EXISTS', PREFIX .. 'verdicts:' .. producer) == 0 then stop_counting(producer) end
  end
  while (tonumber(redis.call('HGET', QUEUE, 'verdict_bytes')) or 0) > most_bytes do
    local producer = redis.call('ZRANGE', SIZES, -1, -1)[1]
    if not producer then return redis.call('HDEL', QUEUE, 'verdict_bytes') end
    drop_oldest_verdicts(producer, math.floor(redis.call('ZCARD', PREFIX .. 'verdicts:' .. producer) / 2) + 1)
  end
end

#!lua flags=no-writes
-- What became of a producer's sequence numbers `first` to `last`: {sent, pending, forgotten, verdict}.
-- ARGV: producer, channel or "" for all, first, last.
local producer_key, verdicts_key = PREFIX .. 'producer:' .. ARGV[1], PREFIX .. 'verdicts:' .. ARGV[1]
local last = tonumber(ARGV[4])
local known = redis.call('HMGET', producer_key, 'sent', 'forgotten', 'verdicts', 'done:' .. ARGV[2])
local sent, forgotten = tonumber(known[1]) or 0, tonumber(known[2]) or 0

-- A channel has a `done:` field only while it has writes pending.
local pending = known[4] and tonumber(known[4]) < last
if ARGV[2] == '' then
  local fields = redis.call('HGETALL', producer_key)
  for i = 1, #fields, 2 do
    pending = pending or (string.sub(fields[i], 1, 5) == 'done:' and tonumber(fields[i + 1]) < last)
  end
end
if pending then return {sent, 1, forgotten, false} end

if known[3] and redis.call('EXISTS', verdicts_key) == 0 then forgotten = sent end -- Evicted.
local verdict = redis.call('ZRANGE', verdicts_key, ARGV[3], '+inf', 'BYSCORE', 'LIMIT', 0, 1)[1]
return {sent, 0, forgotten, verdict and cmsgpack.unpack(verdict)[1] <= last and verdict or false}

#!lua flags=allow-oom
-- Tells receipts which writes were erased, and makes the queue's counts true again.
-- ARGV: the leader, the lifetime of a producer, and the streams and producers that erasures.py packs.
if redis.call('HGET', QUEUE, 'leader') ~= ARGV[1] then return end
local streams, producers = unpack(cmsgpack.unpack(ARGV[3]))

-- Receipts are told first, since Redis does not undo a script that fails halfway.
for _, each in ipairs(producers) do
  local producer, channel, last_accepted, last_kept, gaps = unpack(each)
  local key = PREFIX .. 'producer:' .. producer
  local known = redis.call('HMGET', key, channel, 'erased', 'passed:' .. channel)
  last_kept = math.max(last_kept, tonumber(known[3]) or 0) -- Writes that are aside keep it open too.
  if known[1] then
    local erased = known[2] and cmsgpack.unpack(known[2]) or {}
    for _, gap in ipairs(gaps) do erased[#erased + 1] = {channel, gap[1], gap[2]} end
    redis.call('HSET', key, 'erased', cmsgpack.pack(erased))
  end
  -- Unless it has sent more since, the channel must not stay open for a write that will never be applied.
  if tonumber(known[1]) == last_accepted then
    if last_kept > 0 then redis.call('HSET', key, channel, int(last_kept)) else close_channel(producer, channel, ARGV[2]) end
  end
end

for _, each in ipairs(streams) do
  local name, lost_rows, lost_bytes, gone = unpack(each)
  local state, head = load_stream(name), inspect_stream(name).head
  state[ROWS], state[TRIMMED] = state[ROWS] - lost_rows, gone
  if head or state[ROWS] > 0 then
    free_bytes(name, state, lost_bytes)
    if head and position_of(head) ~= state[HEAD] then
      state[HEAD], state[FIRST], state[PARTIAL] = position_of(head), start_of(head), 0
    end
    redis.call('HSET', QUEUE, 'stream:' .. name, cmsgpack.pack(state))
  else
    drop_stream(name, state)
  end
end

#!lua flags=no-writes
-- Returns {now, streams, pending} for the channels that may have lost entries, as erasures.py describes them.
local streams, suspects, fields = {}, {}, redis.call('HKEYS', QUEUE)
for _, field in ipairs(fields) do
  local name = string.match(field, '^stream:(.*)')
  if name then
    local state, found = load_stream(name), inspect_stream(name)
    local head, last = found.head and head_of(state, found.head) or 0, found.tail and position_of(found.tail) or 0
    local is_suspect, channel = may_be_erased(state, found), string.match(name, '^[^@]*')
    suspects[channel] = suspects[channel] or is_suspect
    local rows = state[ROWS] + (found.head and position_of(found.head) == state[HEAD] and state[PARTIAL] or 0)
    streams[#streams + 1] = {channel, {name, is_suspect and 1 or 0, rows, state[ADDED] - state[REMOVED],
      head, last, found.last_deleted or 0, found.gone}}
  end
end

local wanted, pending = {}, {}
for _, each in ipairs(streams) do
  if suspects[each[1]] then wanted[#wanted + 1] = each[2] end
end
for _, producer in ipairs(redis.call('ZRANGE', PREFIX .. 'pending', 0, -1)) do
  local key = PREFIX .. 'producer:' .. producer
  local record = redis.call('HGETALL', key)
  for i = 1, #record, 2 do
    local channel = string.match(record[i], '^done:(.*)')
    if channel and suspects[channel] then
      local last, passed = unpack(redis.call('HMGET', key, channel, 'passed:' .. channel))
      pending[#pending + 1] = {producer, channel, tonumber(passed or record[i + 1]), tonumber(last)}
    end
  end
end
return {now(), wanted, pending}

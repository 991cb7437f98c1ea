#!lua
-- Appends all of a send's messages, or none. Returns nil, or the channel that has no room.
-- ARGV: producer, previous, idle, default limit; then channel, first, rows, width, body for each message.
local producer, previous = ARGV[1], tonumber(ARGV[2])
local producer_key = PREFIX .. 'producer:' .. producer
local FENCE_BYTES, ENTRY_OVERHEAD_BYTES = 262144, 64

local known = redis.call('HMGET', producer_key, 'sent', 'open', 'open_bulk')
local sent, open, open_bulk = tonumber(known[1]) or 0, tonumber(known[2]) or 0, tonumber(known[3]) or 0
if tonumber(ARGV[6]) <= sent then
  -- A resend. The write gives a WAIT that follows something to wait for.
  redis.call('HINCRBY', producer_key, 'resends', 1)
  return nil
end

local totals = redis.call('HMGET', QUEUE, 'position', 'bytes', 'bulk_bytes', 'limit')
local bytes, bulk_bytes = tonumber(totals[2]) or 0, tonumber(totals[3]) or 0
local limit = tonumber(totals[4]) or tonumber(ARGV[4])
local position = math.max(tonumber(totals[1]) or 0, now())
local was_open = open > 0
local channels, streams, entries = {}, {}, {}
local queue_fields, producer_fields = {}, {}

local function put(fields, name, value)
  fields[#fields + 1] = name
  fields[#fields + 1] = value
end

-- Nothing is written until every message is known to fit.
for i = 5, #ARGV, 5 do
  local name, first, rows, body = ARGV[i], tonumber(ARGV[i + 1]), tonumber(ARGV[i + 2]), ARGV[i + 4]
  local width, kind = tonumber(ARGV[i + 3]), string.match(name, '^(%l+):[^@]+$')
  if (kind ~= 'row' and kind ~= 'bulk' and kind ~= 'call') or not (first and rows and width) or rows < 1 then
    return redis.error_reply('ERR malformed message')
  end
  -- A row write behind its producer's bulk work gets a stream of its own, where it delays nobody else.
  local stream_name = (kind == 'row' and open_bulk == 0) and name or name .. '@' .. producer
  local channel, stream = channels[name], streams[stream_name]
  position = position + 1
  if not stream then
    local stored = redis.call('HMGET', QUEUE, 'stream:' .. stream_name, 'bytes:' .. name)
    stream = stored[1] and cmsgpack.unpack(stored[1]) or {0, 0, 0, 0, position, width, 0}
    streams[stream_name] = stream
    if not channel then
      channel = {bytes = tonumber(stored[2]) or 0}
      channels[name] = channel
      if not (was_open and redis.call('HEXISTS', producer_key, name) == 1) then
        put(producer_fields, 'done:' .. name, int(first - 1))
        open = open + 1
        if kind == 'bulk' then open_bulk = open_bulk + 1 end
      end
    end
  end
  local entry = '\149' .. cmsgpack.pack(producer, first, rows, width) .. struct.pack('>BI4', 198, #body) .. body
  local size = #entry + ENTRY_OVERHEAD_BYTES
  -- The bulk lane gets three quarters of the room, and a channel three times what it leaves free.
  local free = limit - bytes - size
  if kind ~= 'row' then
    free = math.min(free, limit * 0.75 - bulk_bytes - size)
    bulk_bytes = bulk_bytes + size
  end
  if channel.bytes > 3 * free then return name end
  bytes, channel.bytes, channel.last = bytes + size, channel.bytes + size, first + rows - 1
  stream[ROWS], stream[ADDED], stream[WIDTH] = stream[ROWS] + rows, stream[ADDED] + size, width
  local fence = stream[ADDED] - stream[FENCED] >= FENCE_BYTES and stream[ADDED]
  if fence then stream[FENCED] = fence end
  entries[#entries + 1] = {stream_name, int(position), entry, fence}
end

local last_ids = {}
for _, entry in ipairs(entries) do
  redis.call('XADD', PREFIX .. 'stream:' .. entry[1], entry[2] .. '-0', 'm', entry[3])
  if entry[4] then redis.call('ZADD', PREFIX .. 'fences:' .. entry[1], entry[2], int(entry[4])) end
  last_ids[entry[1]] = entry[2]
end
for name, stream in pairs(streams) do
  put(queue_fields, 'stream:' .. name, cmsgpack.pack(stream))
  redis.call('ZADD', PREFIX .. 'active', last_ids[name], name)
end
for name, channel in pairs(channels) do
  put(queue_fields, 'bytes:' .. name, int(channel.bytes))
  put(producer_fields, name, int(channel.last))
end

if sent < previous then
  -- Redis has forgotten writes that it accepted. Their receipts must never read as committed.
  local cause = ARGV[3] == '1' and 'expired' or 'lost'
  redis.call('ZADD', PREFIX .. 'verdicts:' .. producer, ARGV[2], cmsgpack.pack({sent + 1, previous, cause, ''}))
  put(producer_fields, 'verdicts', 1)
  if cause == 'lost' then redis.call('HINCRBY', QUEUE, 'losses', 1) end
end
redis.call('HSET', QUEUE, 'position', int(position), 'bytes', int(bytes), 'bulk_bytes', int(bulk_bytes),
  unpack(queue_fields))
redis.call('HSET', producer_key, 'sent', int(ARGV[#ARGV - 3] + ARGV[#ARGV - 2] - 1), 'open', open,
  'open_bulk', open_bulk, unpack(producer_fields))
if known[1] and not was_open then
  redis.call('PERSIST', producer_key)
  redis.call('PERSIST', PREFIX .. 'verdicts:' .. producer)
end
redis.call('XADD', PREFIX .. 'bell', 'MAXLEN', '1', '*', 'b', '')
return nil

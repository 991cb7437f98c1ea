-- Put at the top of every script. KEYS[1] is "{name}:queue", whose hash tag all other keys share.
--
--   queue              hash: position, totals, each channel's bytes and each stream's state
--   stream:<stream>    the messages. An entry's id is its last message's position, which rises across all streams
--   fences:<stream>    sorted set: bytes added so far, by position, so that a reader can bound its reads
--   active             sorted set: streams with entries, by their last position
--   bell               a stream of one entry, rung for a sleeping service, for high priority, and by a waiting caller
--   committed          sorted set: the channels that were last committed to, by when
--   producer:<id>      hash: the last number and token accepted, and the channels with writes pending
--   pending            sorted set: the producers that have writes pending
--   aside:<id> <chan>  sorted set: the first number of each write that is aside, by its last
--   aside              sorted set: the ends of those keys' names
--   verdicts:<id>      sorted set: why writes failed, by their last sequence number
--   verdict_bytes      sorted set: the producers that have verdicts, by the size of those
--   returned           hash: the values that writes asked for, by "<id> <number>", and their `bytes` in all
--   returned_at        sorted set: those fields, by when they were stored
local QUEUE = KEYS[1]
local PREFIX = string.sub(QUEUE, 1, -6)
-- A stream's state, packed into one field of the queue hash.
-- HEAD is its first entry's position. No message before FIRST is left, though that entry may be a bundle which has some.
-- They are two fields because a service that does not know bundles moves HEAD alone, and FIRST then stays true.
local ROWS, ADDED, REMOVED, FENCED, HEAD, WIDTH, PARTIAL, OVERHEAD, FIRST, TRIMMED = 1, 2, 3, 4, 5, 6, 7, 8, 9, 10

-- While a Cluster moves our slot, touching a key that is not here stops a script halfway, and Redis undoes nothing.
-- A key that never exists finds that out before anything is written.
if type(redis.pcall('EXISTS', PREFIX .. 'never')) == 'table' then
  return redis.error_reply('TRYAGAIN the queue is moving to another node, or this user may not run EXISTS')
end

-- Lua would write a position in exponent form.
local function int(number) return string.format('%d', number) end

local function now()
  local time = redis.call('TIME')
  return time[1] * 1000000 + time[2]
end

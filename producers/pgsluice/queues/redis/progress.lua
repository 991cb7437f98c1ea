#!lua flags=allow-oom
-- What became of some spans of sequence numbers.
-- For each it returns {sent, pending, forgotten, verdict, failed, returned, the token of its producer's last send}.
-- ARGV, for each span: producer, channel or "" for all, first, last, and 1 if its write asked for values.

-- If the key has been deleted, any of them may be.
local function has_aside(producer, channel, first, last)
  local key = PREFIX .. 'aside:' .. producer .. ' ' .. channel
  local next_aside = redis.call('ZRANGE', key, int(first), '+inf', 'BYSCORE', 'LIMIT', 0, 1)[1]
  return redis.call('EXISTS', key) == 0 or (next_aside and tonumber(next_aside) <= last)
end

local function is_pending(producer, channel, first, last, sent, done, open, passed)
  local producer_key = PREFIX .. 'producer:' .. producer
  -- A channel has a `passed:` field only while it has writes aside, and a `done:` field only while it has any pending.
  if passed and tonumber(passed) >= last and tonumber(done) < last then return has_aside(producer, channel, first, last) end
  if channel ~= '' then return done and tonumber(done) < last end
  -- A flush usually covers all that was sent. The count of open channels then answers it, without a look at each.
  if last >= sent and (tonumber(open) or 0) > 0 then return true end
  local fields = redis.call('HGETALL', producer_key)
  for i = 1, #fields, 2 do
    if string.sub(fields[i], 1, 5) == 'done:' and tonumber(fields[i + 1]) < last then return true end
  end
  return false
end

local function count_failed(verdicts_key, first, last)
  local verdicts, count = redis.call('ZRANGE', verdicts_key, int(first), int(last), 'BYSCORE'), 0
  verdicts[#verdicts + 1] = redis.call('ZRANGE', verdicts_key, '(' .. int(last), '+inf', 'BYSCORE', 'LIMIT', 0, 1)[1]
  for _, packed in ipairs(verdicts) do
    local verdict = cmsgpack.unpack(packed)
    count = count + math.max(0, math.min(verdict[2], last) - math.max(verdict[1], first) + 1)
  end
  return count
end

-- The service notes which of a channel's numbers were erased from its streams before it could apply them.
local function erased_among(packed, channel, first, last)
  for _, gap in ipairs(cmsgpack.unpack(packed)) do
    if (channel == '' or channel == gap[1]) and gap[2] <= last and gap[3] >= first then
      return cmsgpack.pack({gap[2], gap[3], 'lost', ''})
    end
  end
end

-- The service then stops gathering. It is told once for each send, so a long wait does not keep it from gathering.
-- This is only a hint, and so is kept from the append-only file, whose sync would take longer than all the rest.
local function say_that_a_caller_waits(producer_key, sent)
  redis.set_repl(redis.REPL_NONE)
  redis.call('HSET', producer_key, 'waited', int(sent))
  redis.call('HINCRBY', QUEUE, 'waits', 1)
  redis.call('XADD', PREFIX .. 'bell', 'MAXLEN', '1', '*', 'b', '')
end

local function progress(producer, channel, first, last, returns)
  local producer_key, verdicts_key = PREFIX .. 'producer:' .. producer, PREFIX .. 'verdicts:' .. producer
  local known = redis.call('HMGET', producer_key,
    'sent', 'forgotten', 'verdicts', 'done:' .. channel, 'token', 'open', 'erased', 'waited', 'passed:' .. channel)
  local sent, forgotten, token = tonumber(known[1]) or 0, tonumber(known[2]) or 0, known[5] or ''
  if is_pending(producer, channel, first, last, sent, known[4], known[6], known[9]) then
    if tonumber(known[8]) ~= sent then say_that_a_caller_waits(producer_key, sent) end
    return {sent, 1, forgotten, false, 0, false, token}
  end

  local erased = known[7] and erased_among(known[7], channel, first, last)
  if erased then return {sent, 0, forgotten, erased, 0, false, token} end
  if known[3] and redis.call('EXISTS', verdicts_key) == 0 then forgotten = sent end -- Evicted.
  local verdict = redis.call('ZRANGE', verdicts_key, int(first), '+inf', 'BYSCORE', 'LIMIT', 0, 1)[1]
  if verdict and cmsgpack.unpack(verdict)[1] <= last then
    local failed = string.sub(channel, 1, 5) == 'bulk:' and count_failed(verdicts_key, first, last) or 0
    return {sent, 0, forgotten, verdict, failed, false, token}
  end
  local returned = returns and redis.call('HGET', PREFIX .. 'returned', producer .. ' ' .. int(first))
  return {sent, 0, forgotten, false, 0, returned, token}
end

local answers = {}
for i = 1, #ARGV, 5 do
  answers[#answers + 1] = progress(ARGV[i], ARGV[i + 1], tonumber(ARGV[i + 2]), tonumber(ARGV[i + 3]), ARGV[i + 4] == '1')
end
return answers

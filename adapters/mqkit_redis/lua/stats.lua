-- Returns a group's ready, in-flight and delayed entries.
-- KEYS: members, due, streams, retry streams   ARGV: group

local members, due, group, now = KEYS[1], KEYS[2], ARGV[1], get_time_ms()
local SMALL_COUNT, LARGE_COUNT = 10, 10000

local function count_unread(stream, info, max_count)
  local after = '(' .. info['last-delivered-id']
  local count = #call('XRANGE', stream, after, '+', 'COUNT', max_count)
  return count < max_count and count
end

-- XRANGE copies the entries, so larger counts use the group's lag. Redis has no lag after XDEL, and
-- 7.0 permanently overstates it after replaying its append-only file.
local function estimate_unread(stream, info)
  if not info.lag then return count_unread(stream, info, LARGE_COUNT) end
  local max_count = math.max(call('XLEN', stream) - info.pending, SMALL_COUNT)
  return count_unread(stream, info, SMALL_COUNT) or math.min(info.lag, max_count)
end

local function is_live(consumer)
  return not is_mqkit_consumer(consumer) or tonumber(call('ZSCORE', members, consumer) or 0) > now
end

require_group(KEYS[3], group)
local ready, in_flight, known = call('ZCOUNT', due, '-inf', now), 0, true
local delayed = call('ZCARD', due) - ready
for i = 3, #KEYS do
  local info = find_group(KEYS[i], group)
  if info then
    local count = estimate_unread(KEYS[i], info)
    if count then ready = ready + count else known = false end
    for _, holder in ipairs(call('XPENDING', KEYS[i], group)[4] or {}) do
      local owner, pending = holder[1], holder[2]
      if is_live(owner) then in_flight = in_flight + pending else ready = ready + pending end
    end
  end
end
return {known and ready, in_flight, delayed}

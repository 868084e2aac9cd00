-- Acks, releases or extends entries. Returns, for each stream, the ids that another consumer owns.
-- KEYS: ..., streams
-- ARGV: ..., action, whether other clients share the group,
--       then for each stream: whether to trim it, n, n ids

local action, shared = ARGV[4], ARGV[5] == '1'
local RELEASED = CONSUMER_PREFIX .. 'released' -- Never a member, so any consumer can claim from it.

local function parse_id(id)
  local ms, sequence = id:match('(%d+)-(%d+)')
  return tonumber(ms), tonumber(sequence)
end

-- Deletes the entries before the first one that some group has not acked.
local function trim_stream(stream)
  local min_ms, min_sequence = math.huge, 0
  for _, flat in ipairs(call('XINFO', 'GROUPS', stream)) do
    local info, ms, sequence = to_table(flat)
    if info.pending > 0 then
      ms, sequence = parse_id(call('XPENDING', stream, info.name, '-', '+', 1)[1][1])
    else
      ms, sequence = parse_id(info['last-delivered-id'])
      sequence = sequence + 1
    end
    if ms < min_ms or (ms == min_ms and sequence < min_sequence) then
      min_ms, min_sequence = ms, sequence
    end
  end
  call('XTRIM', stream, 'MINID', string.format('%.0f-%.0f', min_ms, min_sequence))
end

local function settle_entry(stream, id, deliveries)
  if action == 'ack' then
    call('XACK', stream, group, id)
  elseif action == 'extend' then
    call('XCLAIM', stream, group, consumer_name, 0, id, 'JUSTID')
  else -- A release does not count as a delivery.
    local count = math.max(deliveries - 1, 0)
    call('XCLAIM', stream, group, RELEASED, 0, id, 'RETRYCOUNT', count, 'JUSTID')
  end
end

extend_lease()
local lost, index = {}, 6
for k = 3, #KEYS do
  local stream, first, last = KEYS[k], index + 2, index + 1 + ARGV[index + 1]
  local lost_ids = {}
  if action == 'ack' and not shared then
    for i = first, last, CHUNK_SIZE do
      call('XACK', stream, group, unpack(ARGV, i, math.min(i + CHUNK_SIZE - 1, last)))
    end
  else
    for i = first, last do
      local row = call('XPENDING', stream, group, ARGV[i], ARGV[i], 1)[1]
      if row and row[2] == consumer_name then
        settle_entry(stream, row[1], row[4])
      elseif row and row[2] ~= RELEASED then
        lost_ids[#lost_ids + 1] = row[1]
      end
    end
  end
  if action == 'ack' and ARGV[index] == '1' then trim_stream(stream) end
  lost[k - 2], index = lost_ids, last + 1
end
if action == 'release' then wake_consumers(wakeup) end
return lost

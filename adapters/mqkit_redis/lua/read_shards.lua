-- Reads each stream from its cursor: pending entries first, then new ones.
-- KEYS: ..., owners, streams   ARGV: ..., limit, then for each stream: its shard, the cursor
-- Returns {entries, redelivery counts, cursor} for each stream.

local owners, streams = KEYS[3], #KEYS - 3
local limit = tonumber(ARGV[4])
local capacity = limit

-- Returns whether the stream may have more.
local function read_shard_stream(stream, batch, max_count)
  local count = 0
  while count < max_count do
    local start = '(' .. batch[3]
    local rows = call('XPENDING', stream, group, start, '+', max_count - count, consumer_name)
    if #rows == 0 then break end
    count, batch[3] = count + claim_entries(stream, rows, batch), rows[#rows][1]
  end
  local new = count < max_count and read_new_entries(stream, max_count - count, batch) or 0
  if new > 0 then batch[3] = batch[1][#batch[1]][1] end
  capacity = capacity - count - new
  return count + new == max_count
end

extend_lease()
local batches, unfinished = {}, {}
for i = 1, streams do
  if call('HGET', owners, ARGV[3 + 2 * i]) ~= consumer_name then
    raise_error('LAPSED', consumer_name)
  end
  batches[i] = {{}, {}, ARGV[4 + 2 * i]}
end
-- Divide the capacity evenly, then divide what remains among the streams that have more.
for i = 1, streams do
  local quota = math.ceil(capacity / (streams - i + 1))
  if capacity > 0 and read_shard_stream(KEYS[3 + i], batches[i], quota) then
    unfinished[#unfinished + 1] = i
  end
end
for n, i in ipairs(unfinished) do
  local quota = math.ceil(capacity / (#unfinished - n + 1))
  if capacity > 0 then read_shard_stream(KEYS[3 + i], batches[i], quota) end
end
-- The consumer next blocks on the cursors, so they must skip entries that others have acked.
if capacity == limit then
  for i = 1, streams do batches[i][3] = require_group(KEYS[3 + i], group)['last-delivered-id'] end
end
return batches

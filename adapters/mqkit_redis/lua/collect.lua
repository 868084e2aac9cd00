-- Collects the entries that are not new: released ones, those of expired leases, and retries.
-- KEYS: ..., delayed, due, stream, optionally the retry stream   ARGV: ..., limit
-- Returns the milliseconds until the next run, then {entries, redelivery counts} for each stream.

local delayed, due, retry = KEYS[3], KEYS[4], KEYS[6]
local capacity = tonumber(ARGV[4])
local wait = math.min(1000, lease / 3)

local function reclaim_entries(stream, batch)
  for _, holder in ipairs(call('XPENDING', stream, group)[4] or {}) do
    local name = holder[1]
    if capacity > 0 and not is_member(name) then
      -- Another client's consumer has no lease, so this consumer's lease is its idle limit.
      local idle = is_mqkit_consumer(name) and 0 or lease
      local rows = call('XPENDING', stream, group, 'IDLE', idle, '-', '+', capacity, name)
      capacity = capacity - claim_entries(stream, rows, batch)
    end
  end
  delete_departed_consumers(stream)
end

local function move_due_entries()
  for _, id in ipairs(call('ZRANGE', due, '-inf', now, 'BYSCORE', 'LIMIT', 0, capacity)) do
    local entry = call('XRANGE', delayed, id, id)[1]
    if entry then call('XADD', retry, '*', unpack(entry[2])) end
    call('XDEL', delayed, id)
    call('ZREM', due, id)
  end
  local next_due_time = call('ZRANGE', due, 0, 0, 'WITHSCORES')[2]
  if next_due_time then wait = math.min(wait, math.max(next_due_time - now, 0)) end
end

extend_lease()
remove_expired_members()
local batches = {}
for i = 5, #KEYS do
  batches[i - 4] = {{}, {}}
  reclaim_entries(KEYS[i], batches[i - 4])
end
if retry and capacity > 0 then
  move_due_entries()
  capacity = capacity - read_new_entries(retry, capacity, batches[2])
end
if retry then
  -- Deleting a consumer of the wakeup stream discards the wakeups that are pending for it.
  for _, consumer in ipairs(list_consumers(wakeup)) do
    if consumer.pending > 0 or not is_member(consumer.name) then
      call('XGROUP', 'DELCONSUMER', wakeup, group, consumer.name)
    end
  end
end
if capacity == 0 then -- Entries may remain, so wake other consumers.
  wait = 0
  wake_consumers(wakeup)
end
return {wait, unpack(batches)}

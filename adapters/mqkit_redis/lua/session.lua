-- Prefix of each script that a consumer runs.
-- KEYS: members, wakeup, ...   ARGV: group, consumer, lease, ...

local members, wakeup = KEYS[1], KEYS[2]
local group, consumer_name, lease = ARGV[1], ARGV[2], tonumber(ARGV[3])
local now = get_time_ms()

local function is_member(consumer)
  return call('ZSCORE', members, consumer)
end

-- An expired lease is still valid until another consumer removes the member.
local function extend_lease()
  if not is_member(consumer_name) then raise_error('LAPSED', consumer_name) end
  call('ZADD', members, now + lease, consumer_name)
end

local function remove_expired_members()
  call('ZREMRANGEBYSCORE', members, '-inf', now)
end

local function list_consumers(stream)
  local found = {}
  for i, flat in ipairs(call('XINFO', 'CONSUMERS', stream, group)) do found[i] = to_table(flat) end
  return found
end

-- Deleting a consumer discards its pending entries, so those that have any are kept.
local function delete_departed_consumers(stream)
  for _, consumer in ipairs(list_consumers(stream)) do
    local name = consumer.name
    if consumer.pending == 0 and is_mqkit_consumer(name) and not is_member(name) then
      call('XGROUP', 'DELCONSUMER', stream, group, name)
    end
  end
end

-- Claims the entries in XPENDING's `rows`, and adds them and their redelivery counts to `batch`.
-- Returns the number claimed. XCLAIM omits an entry that was deleted from the stream.
local function claim_entries(stream, rows, batch)
  local entries, counts = batch[1], batch[2]
  local before = #entries
  for _, row in ipairs(rows) do
    local entry = call('XCLAIM', stream, group, consumer_name, 0, row[1])[1]
    if entry then entries[#entries + 1], counts[#counts + 1] = entry, row[4] end
  end
  return #entries - before
end

-- Adds up to `limit` entries that were never delivered to `batch`, and returns their number.
local function read_new_entries(stream, limit, batch)
  local reply =
    call('XREADGROUP', 'GROUP', group, consumer_name, 'COUNT', limit, 'STREAMS', stream, '>')
  if not reply then return 0 end
  local entries, before = batch[1], #batch[1]
  for i, entry in ipairs(reply[1][2]) do entries[before + i] = entry end
  return #entries - before
end

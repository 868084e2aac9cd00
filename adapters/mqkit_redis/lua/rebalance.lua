-- Acquires and releases shards. Returns the members, and the shards that this consumer owns.
-- KEYS: ..., owners, the streams of each shard in turn
-- ARGV: ..., streams per shard, then for each shard 'acquire', 'release' or ''

local owners, streams_per_shard = KEYS[3], tonumber(ARGV[4])

-- JUSTID does not change the delivery count, which is incremented when the entry is read.
local function claim_pending_entries(stream)
  local start = '-'
  repeat
    local rows = call('XPENDING', stream, group, start, '+', CHUNK_SIZE)
    for _, row in ipairs(rows) do
      call('XCLAIM', stream, group, consumer_name, 0, row[1], 'JUSTID')
      start = '(' .. row[1]
    end
  until #rows < CHUNK_SIZE
  delete_departed_consumers(stream)
end

extend_lease()
remove_expired_members()
local owned = {}
for shard = 0, #ARGV - 5 do
  local action, owner = ARGV[5 + shard], call('HGET', owners, shard)
  if action == 'release' and owner == consumer_name then
    call('HDEL', owners, shard)
  elseif action == 'acquire' and (not owner or owner == consumer_name or not is_member(owner)) then
    for i = 1, streams_per_shard do
      claim_pending_entries(KEYS[3 + shard * streams_per_shard + i])
    end
    call('HSET', owners, shard, consumer_name)
    owned[#owned + 1] = shard
  elseif owner == consumer_name then
    owned[#owned + 1] = shard
  end
end
return {call('ZRANGE', members, 0, -1), owned}

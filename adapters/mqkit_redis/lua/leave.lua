-- Ends the consumer's lease, so that others can claim its pending entries at once.
-- KEYS: ..., owners, streams

local owners = KEYS[3]
call('ZREM', members, consumer_name)
for shard, owner in pairs(to_table(call('HGETALL', owners))) do
  if owner == consumer_name then call('HDEL', owners, shard) end
end
for i = 4, #KEYS do delete_departed_consumers(KEYS[i]) end
if call('EXISTS', wakeup) == 1 then call('XGROUP', 'DELCONSUMER', wakeup, group, consumer_name) end
wake_consumers(wakeup)

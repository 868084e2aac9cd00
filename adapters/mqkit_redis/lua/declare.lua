-- Creates the missing keys of a channel and, if one is given, of a group.
-- KEYS: metadata, streams, as many retry streams, wakeup, streams with no group
-- ARGV: the definition, then: mqkit's name for the group, Redis's, number of streams, start

local label, group, shards, start = ARGV[5], ARGV[6], tonumber(ARGV[7]), ARGV[8]

local function create_group(stream, from)
  if find_group(stream, group) then return end
  if from == 'latest' and call('EXISTS', stream) == 1 then
    -- Without ENTRIESREAD, Redis cannot compute the group's lag.
    local added = to_table(call('XINFO', 'STREAM', stream))['entries-added']
    call('XGROUP', 'CREATE', stream, group, '$', 'ENTRIESREAD', added)
  else
    call('XGROUP', 'CREATE', stream, group, '0', 'MKSTREAM')
  end
end

if group then
  for i = 2, 1 + shards do
    if start == 'existing' then require_group(KEYS[i], group) else create_group(KEYS[i], start) end
  end
  for i = 2 + shards, 2 + 2 * shards do create_group(KEYS[i], 'earliest') end
  for i = 3 + 2 * shards, #KEYS do
    if call('EXISTS', KEYS[i]) == 0 then call('XADD', KEYS[i], 'MAXLEN', 0, '*', '', '') end
  end
  call('HSET', metadata, 'group:' .. label, start == 'existing' and group or '')
end
call('HSET', metadata, 'format', format, 'kind', kind, 'partitions', partitions)

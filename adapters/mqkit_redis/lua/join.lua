-- Adds the consumer to the group's members.
-- KEYS: ..., streams

for i = 3, #KEYS do require_group(KEYS[i], group) end
call('ZADD', members, now + lease, consumer_name)

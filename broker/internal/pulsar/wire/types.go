package wire

// Type says which command a frame holds.
type Type uint32

// The commands that Weir reads or writes. A comment names the body where the name doesn't.
const (
	TypeConnect             Type = 2
	TypeConnected           Type = 3
	TypeSubscribe           Type = 4
	TypeOpenProducer        Type = 5
	TypeSend                Type = 6
	TypeReceipt             Type = 7
	TypeSendFailure         Type = 8
	TypeDelivery            Type = 9
	TypeAck                 Type = 10
	TypeFlow                Type = 11
	TypeUnsubscribe         Type = 12 // AboutConsumer
	TypeSuccess             Type = 13
	TypeFailure             Type = 14
	TypeCloseProducer       Type = 15 // Close
	TypeCloseConsumer       Type = 16 // Close
	TypeProducerOpened      Type = 17
	TypePing                Type = 18 // Empty
	TypePong                Type = 19 // Empty
	TypeRedeliver           Type = 20
	TypePartitions          Type = 21
	TypePartitionsAnswer    Type = 22
	TypeLookup              Type = 23
	TypeLookupAnswer        Type = 24
	TypeConsumerStats       Type = 25
	TypeConsumerStatsAnswer Type = 26
	TypeEndOfTopic          Type = 27 // Notice
	TypeSeek                Type = 28
	TypeLastID              Type = 29 // AboutConsumer
	TypeLastIDAnswer        Type = 30
	TypeActiveChange        Type = 31 // Notice
	TypeListTopics          Type = 32
	TypeListTopicsAnswer    Type = 33
	TypeGetSchema           Type = 34
	TypeGetSchemaAnswer     Type = 35
	TypeChallenge           Type = 36 // Exchange
	TypeNewToken            Type = 37 // Exchange
	TypeAckAnswer           Type = 38
	TypeAddSchema           Type = 39
	TypeAddSchemaAnswer     Type = 40
)

// Feature names what a command that Weir doesn't serve belongs to, if it is a request whose
// body can be read as Unserved. Otherwise it returns "".
func (t Type) Feature() string {
	switch {
	case t >= 50 && t <= 62 && t%2 == 0:
		return "transactions"
	case t == 64 || t == 67:
		return "topic watchers"
	case t >= 70 && t <= 81:
		return "scalable topics and coordinator discovery"
	}
	return ""
}

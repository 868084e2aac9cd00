// Command pstest serves Google's in-memory Pub/Sub fake at the HOST:PORT given as its argument.
package main

import (
	"log"
	"net"
	"os"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"cloud.google.com/go/pubsub/v2/pstest"
	"google.golang.org/grpc"
)

// Pub/Sub accepts publish requests of 10 MB, and gRPC's default limit is 4 MiB.
const maxRequestBytes = 11 << 20

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: pstest HOST:PORT")
	}
	listener, err := net.Listen("tcp", os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	// The fake's own gRPC server takes no options, so its services are registered on a second one.
	services := &pstest.NewServerWithAddress("127.0.0.1:0").GServer
	server := grpc.NewServer(grpc.MaxRecvMsgSize(maxRequestBytes))
	pubsubpb.RegisterPublisherServer(server, services)
	pubsubpb.RegisterSubscriberServer(server, services)
	pubsubpb.RegisterSchemaServiceServer(server, services)
	log.Printf("Server started, listening on %s", listener.Addr())
	log.Fatal(server.Serve(listener))
}

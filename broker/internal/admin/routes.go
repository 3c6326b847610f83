package admin

import (
	"net/http"
	"slices"

	"github.com/weir/weir/broker/internal/auth"
	"github.com/weir/weir/broker/internal/topic"
)

// A route's right holds for the namespace or the tenant in its path.
const (
	rightPublic      = auth.Public
	rightLookup      = auth.Lookup
	rightProduce     = auth.Produce
	rightConsume     = auth.Consume
	rightAdmin       = auth.Admin
	rightTenantAdmin = auth.TenantAdmin
	rightSuperuser   = auth.Superuser
)

type route struct {
	// pattern is that of an http.ServeMux. {domain} stands for persistent and non-persistent.
	pattern string
	right   auth.Right
	action
}

// A handler's result is encoded by encode.
type handler func(*request) (any, error)

// action is the work of a route.
type action struct {
	// serve runs on the node that the client reached.
	serve handler
	// atOwner runs on the owner of each topic that serve asks for, with that topic in the request.
	atOwner handler
	// once says that doing the work twice would do harm.
	once bool
}

const (
	tenantPath       = "/admin/v2/tenants/{tenant}"
	namespacePath    = "/admin/v2/namespaces/{tenant}/{namespace}"
	domainPath       = "/admin/v2/{domain}/{tenant}/{namespace}"
	topicPath        = domainPath + "/{topic}"
	subscriptionPath = topicPath + "/subscription/{subscription}"
	schemaPath       = "/admin/v2/schemas/{tenant}/{namespace}/{topic}"
	lookupPath       = "/lookup/v2/topic/{domain}/{tenant}/{namespace}/{topic}"
	weirTopicPath    = "/weir/v1/topics/{domain}/{tenant}/{namespace}/{topic}"

	// Only peers are served these.
	syncPath = "/peer/sync"
	lostPath = "/peer/lost"
)

func clientRoutes() []route {
	return append([]route{
		{"GET /healthz", rightPublic, here(live)},
		{"GET /readyz", rightPublic, here(ready)},
		{"GET /metrics", rightSuperuser, here(scrape)},
		{"GET /debug/pprof/{profile}", rightSuperuser, here(profile)},
		{"GET /{$}", rightPublic, here(consoleFile)},
		{"GET /console/{file}", rightPublic, here(consoleFile)},

		{"GET /weir/v1/cluster", rightSuperuser, here(clusterStatus)},
		{"GET /weir/v1/cluster/health", rightSuperuser, here(clusterHealth)},
		{"POST /weir/v1/nodes/{node}/drain", rightSuperuser, here(drainNode)},
		{"DELETE /weir/v1/nodes/{node}", rightSuperuser, here(removeNode)},
		{"GET /weir/v1/namespaces/{tenant}/{namespace}/bundles", rightAdmin, here(bundleStatus)},
		{"GET /weir/v1/bundles", rightSuperuser, here(allBundles)},
		{"GET /weir/v1/topics", rightSuperuser, here(pageTopics)},
		{"GET /weir/v1/namespaces/{tenant}/{namespace}/topics", rightAdmin, here(pageTopics)},
		{"GET " + weirTopicPath + "/explain", rightConsume, action{serve: joinPartitions, atOwner: loaded(explain)}},
		{"GET " + weirTopicPath + "/messages", rightConsume, onTopic(listMessages)},
		{"POST " + weirTopicPath + "/accept-loss", rightSuperuser, action{serve: askOwner, atOwner: acceptLoss, once: true}},

		{"GET /admin/v2/clusters", rightSuperuser, here(listClusters)},
		{"GET /admin/v2/clusters/{cluster}", rightSuperuser, here(getCluster)},
		{"GET /admin/v2/brokers", rightSuperuser, here(listBrokers)},
		{"GET /admin/v2/brokers/{cluster}", rightSuperuser, here(listBrokers)},
		{"GET /admin/v2/brokers/leaderBroker", rightSuperuser, here(leaderBroker)},
		{"GET /admin/v2/brokers/health", rightSuperuser, here(ready)},
		{"GET /admin/v2/brokers/ready", rightSuperuser, here(ready)},

		{"GET /admin/v2/tenants", rightSuperuser, here(listTenants)},
		{"GET " + tenantPath, rightTenantAdmin, here(getTenant)},
		{"PUT " + tenantPath, rightSuperuser, here(putTenant)},
		{"POST " + tenantPath, rightSuperuser, here(putTenant)},
		{"DELETE " + tenantPath, rightSuperuser, here(deleteTenant)},

		{"GET /admin/v2/namespaces/{tenant}", rightTenantAdmin, here(listNamespaces)},
		{"GET " + namespacePath, rightAdmin, here(getNamespace)},
		{"PUT " + namespacePath, rightTenantAdmin, here(createNamespace)},
		{"DELETE " + namespacePath, rightTenantAdmin, here(deleteNamespace)},
		{"GET " + namespacePath + "/permissions", rightTenantAdmin, here(listGrants)},
		{"POST " + namespacePath + "/permissions/{role}", rightTenantAdmin, here(setGrant)},
		{"DELETE " + namespacePath + "/permissions/{role}", rightTenantAdmin, here(setGrant)},
		{"GET " + namespacePath + "/topics", rightLookup, here(listNamespaceTopics)},
		{"GET " + namespacePath + "/bundles", rightAdmin, here(listBundles)},
		{"PUT " + namespacePath + "/unload", rightSuperuser, here(unloadBundles)},
		{"PUT " + namespacePath + "/{bundle}/unload", rightSuperuser, here(unloadBundles)},
		{"PUT " + namespacePath + "/{bundle}/split", rightSuperuser, here(splitBundle)},
		{"POST " + namespacePath + "/clearBacklog", rightAdmin, onNamespace(clearBacklog)},
		{"POST " + namespacePath + "/clearBacklog/{subscription}", rightAdmin, onNamespace(clearBacklog)},
		{"POST " + namespacePath + "/unsubscribe/{subscription}", rightAdmin, onNamespace(deleteSubscription)},

		{"GET " + lookupPath, rightLookup, here(lookUp)},
		{"GET " + lookupPath + "/bundle", rightLookup, here(lookUpBundle)},
		{"GET " + domainPath, rightLookup, here(listTopics)},
		{"GET " + domainPath + "/partitioned", rightLookup, here(listPartitionedTopics)},
		{"PUT " + topicPath, rightAdmin, here(createTopic)},
		{"DELETE " + topicPath, rightAdmin, action{serve: deleteTopic(false), atOwner: checkUnused}},
		{"GET " + topicPath + "/partitions", rightLookup, here(getPartitions)},
		{"PUT " + topicPath + "/partitions", rightAdmin, here(createPartitionedTopic)},
		{"POST " + topicPath + "/partitions", rightAdmin, action{serve: growTopic, atOwner: loaded(shareSubscriptions)}},
		{"DELETE " + topicPath + "/partitions", rightAdmin, action{serve: deleteTopic(true), atOwner: checkUnused}},
		{"GET " + topicPath + "/properties", rightAdmin, here(getProperties)},
		{"PUT " + topicPath + "/unload", rightAdmin, onPartitions(unloadTopic)},
		{"POST " + topicPath + "/terminate", rightAdmin, onTopic(terminate)},
		{"POST " + topicPath + "/terminate/partitions", rightAdmin, action{serve: byPartitionIndex, atOwner: loaded(terminate)}},
		{"GET " + topicPath + "/stats", rightAdmin, onTopic(getStats)},
		{"GET " + topicPath + "/partitioned-stats", rightAdmin, action{serve: sumStats, atOwner: loaded(getStats)}},
		{"GET " + topicPath + "/internalStats", rightAdmin, onTopic(getInternalStats)},
		{"GET " + topicPath + "/lastMessageId", rightConsume, onTopic(lastMessageID)},
		{"GET " + topicPath + "/messageid/{timestamp}", rightConsume, onTopic(messageIDAt)},
		{"GET " + topicPath + "/ledger/{ledger}/entry/{entry}", rightConsume, onTopic(getEntry)},

		{"GET " + topicPath + "/subscriptions", rightConsume, action{serve: mergeNames, atOwner: loaded(listSubscriptions)}},
		{"PUT " + subscriptionPath, rightConsume, action{serve: createSubscriptions, atOwner: createSubscription}},
		{"DELETE " + subscriptionPath, rightConsume, onPartitions(deleteSubscription)},
		{"GET " + subscriptionPath + "/position/{position}", rightConsume, onTopic(peek)},
		{"POST " + subscriptionPath + "/skip/{count}", rightConsume, action{serve: askOwner, atOwner: loaded(skip), once: true}},
		{"POST " + subscriptionPath + "/skip_all", rightConsume, onPartitions(clearBacklog)},
		{"POST " + subscriptionPath + "/expireMessages/{seconds}", rightConsume, onPartitions(expire)},
		{"POST " + topicPath + "/all_subscription/expireMessages/{seconds}", rightAdmin, onPartitions(expire)},
		{"POST " + subscriptionPath + "/resetcursor", rightConsume, action{serve: seekPartitions, atOwner: loaded(seekID)}},
		{"POST " + subscriptionPath + "/resetcursor/{timestamp}", rightConsume, onPartitions(seekTime)},

		{"GET " + schemaPath + "/schema", rightLookup, here(getSchema)},
		{"GET " + schemaPath + "/schema/{version}", rightLookup, here(getSchema)},
		{"GET " + schemaPath + "/schemas", rightLookup, here(listSchemas)},
		{"POST " + schemaPath + "/schema", rightProduce, here(addSchema)},
		{"POST " + schemaPath + "/version", rightProduce, here(findSchema)},
		{"DELETE " + schemaPath + "/schema", rightAdmin, here(deleteSchemas)},
	}, policyRoutes()...)
}

// peerRoutes need no right: the first node has checked the client's, and the transport the node's.
func peerRoutes() []route {
	return append(slices.DeleteFunc(clientRoutes(), func(r route) bool { return r.atOwner == nil }),
		route{"GET " + syncPath, rightPublic, here(catchUp)},
		route{"GET " + lostPath, rightPublic, here(lostLedgers)},
		route{"GET " + loadedTopicsPath, rightPublic, here(peerTopics)},
	)
}

func here(serve handler) action { return action{serve: serve} }

// topicHandler works on a topic that this node serves.
type topicHandler func(*request, *topic.Topic) (any, error)

func loaded(work topicHandler) handler {
	return func(r *request) (any, error) {
		t, err := r.Topics.Open(r.ctx, r.topic, false)
		if err != nil {
			return nil, err
		}
		return work(r, t)
	}
}

// onTopic works on one topic, which can't be a partitioned one.
func onTopic(work topicHandler) action { return action{serve: askOwner, atOwner: loaded(work)} }

func askOwner(r *request) (any, error) { return r.ask(r.topic) }

// onPartitions works on a topic or on each of its partitions, of which some may lack the subscription.
func onPartitions(work topicHandler) action {
	return action{serve: askPartitions, atOwner: loaded(work)}
}

func askPartitions(r *request) (any, error) {
	_, err := r.askEach(r.parts(), http.StatusNotFound)
	return nil, err
}

// onNamespace works on each topic of a namespace, of which some may lack the subscription.
func onNamespace(work topicHandler) action {
	return action{atOwner: loaded(work), serve: func(r *request) (any, error) {
		names, err := r.Topics.List(r.ctx, r.namespace)
		if err == nil {
			_, err = r.askEach(names, http.StatusNotFound)
		}
		return nil, err
	}}
}

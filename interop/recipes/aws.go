package recipes

import (
	"context"
	"net"
	"net/http"

	"github.com/aws/aws-sdk-go-v2/aws"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/config"

	"github.com/sluice/sluice"
)

func loadAWSConfig(ctx context.Context) (aws.Config, error) {
	cfg, err := config.LoadDefaultConfig(ctx, config.WithHTTPClient(awshttp.NewBuildableClient()))
	if err != nil {
		return cfg, err
	}
	built := cfg.HTTPClient.(*awshttp.BuildableClient) // now with AWS_CA_BUNDLE's roots
	t := sluice.From(built.GetTransport())
	t.Resolver = net.DefaultResolver        // race routes through the SDK's dial function
	client := built.Freeze().(*http.Client) // has the SDK's rules for redirects
	client.Transport = t
	cfg.HTTPClient = client
	return cfg, nil
}
